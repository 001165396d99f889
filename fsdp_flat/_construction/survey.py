"""Works out a model's units and flat parameters, without touching it and without other ranks."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._params.bindings import Slot
from .._params.tensor_parallel import split_over
from .._runtime.unit import WRAPPED, Unit, UnitModule
from .._storage.flat_param import handle_of
from .materialize import has_meta

#: Levels that wrappers add to a model, which its names leave out.
_TRANSPARENT = (WRAPPED, "_checkpoint_wrapped_module")
FLAT_PARAM = "_flat_param"


def flat_key(number: int) -> str:
    """The name of a unit's flat parameter."""
    return f"{FLAT_PARAM}_{number}" if number else FLAT_PARAM


def join_names(prefix: str, name: str) -> str:
    """The name of a module's child or parameter, as the plain model has it."""
    return prefix if name in _TRANSPARENT else f"{prefix}.{name}" if prefix else name


@dataclass(eq=False)
class Claim:
    """A parameter, and the attributes in one unit that hold it."""

    param: nn.Parameter
    name: str
    slots: list[Slot] = field(default_factory=list)
    #: The units that use it, by their place in the survey. The first one owns it.
    users: list[int] = field(default_factory=list)


@dataclass(eq=False)
class UnitSurvey:
    module: nn.Module
    name: str
    #: Set if the module is wrapped already. The survey then covers only what was added to it since.
    existing: Unit | None = None
    #: The unit's own modules, parents first: all down to the next unit or ignored module.
    modules: list[nn.Module] = field(default_factory=list)
    #: Where the units directly inside it are, whether they are wrapped already or will be.
    inner: list[Slot] = field(default_factory=list)
    own: list[Claim] = field(default_factory=list)
    #: Parameters tied to one that an earlier unit owns.
    borrowed: list[Claim] = field(default_factory=list)
    #: The modules that have a tensor on the meta device.
    on_meta: list[nn.Module] = field(default_factory=list)

    def children(self) -> list[Unit]:
        """The units directly inside it, once they are all wrapped."""
        return [parent._modules[name]._unit for parent, name in self.inner]  # type: ignore[union-attr, misc]

    def flat_params(self) -> list[list[Claim]]:
        """The own parameters, grouped: a flat parameter has one dtype, and is frozen or is not.

        Tied parameters lie apart, so that the other units that use them gather nothing else.
        """
        groups = collections.defaultdict(list)
        for claim in self.own:
            groups[
                claim.param.dtype, claim.param.requires_grad, tuple(claim.users), split_over(claim.param)
            ].append(claim)
        return list(groups.values())


def survey(
    root: nn.Module,
    selected: dict[nn.Module, Any],
    ignored_modules: set[nn.Module],
    ignored_params: set[nn.Parameter],
) -> list[UnitSurvey]:
    """An entry for each unit that has grown since it was wrapped, each selected module, and the root.

    Inner units come before those around them.
    """
    names: dict[nn.Module, str] = {}
    for name, module in named_modules(root):
        names.setdefault(module, name)
    existing = _existing_units(root) if any(isinstance(module, UnitModule) for module in names) else {}
    units = [
        UnitSurvey(module, names[module], existing.get(module)) for module in (*existing, *selected, root)
    ]
    owners: dict[int, Claim] = {}
    for number, unit in enumerate(units):
        claims: dict[int, Claim] = {}
        for module in _own_modules(unit, selected, ignored_modules):
            params = [
                (name, param)
                for name, param in own_parameters(module)
                if param not in ignored_params and not (unit.existing and handle_of(param))
            ]
            if unit.existing and not params:
                continue
            unit.modules.append(module)
            if has_meta(module, ignored_params):
                unit.on_meta.append(module)
            for name, param in params:
                if id(param) not in claims:
                    claim = claims[id(param)] = Claim(param, join_names(names[module], name))
                    owner = owners.setdefault(id(param), claim)
                    owner.users.append(number)
                    (unit.own if owner is claim and handle_of(param) is None else unit.borrowed).append(claim)
                claims[id(param)].slots.append(Slot(module, name))
    grown: set[Unit] = set()
    for unit in units:
        if (old := unit.existing) and (
            unit.modules or unit.children() != old.children or grown & {*old.children}
        ):
            grown.add(old)
    return [unit for unit in units if unit.existing is None or unit.existing in grown]


def _existing_units(root: nn.Module) -> dict[nn.Module, Unit]:
    """The units under `root`, by their modules, children first."""
    found: dict[nn.Module, Unit] = {}
    seen = set()

    def visit(module: nn.Module) -> None:
        seen.add(module)
        for child in module._modules.values():
            if child is not None and child not in seen:
                visit(child)
        if isinstance(module, UnitModule):
            found[module._unit.module] = module._unit

    visit(root)
    return found


def named_modules(root: nn.Module, every_name: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Each module, parents first, under its first name in the plain model or under all of them."""
    seen, stack = set(), [("", root)]
    while stack:
        name, module = stack.pop()
        if every_name or module not in seen:
            seen.add(module)
            yield name, module
            if module._modules:
                children = reversed(module._modules.items())
                stack += [(join_names(name, key), child) for key, child in children if child is not None]


def own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """A module's own parameters, with the hidden ones that lie beside `_parameters`."""
    for key, param in module._parameters.items():
        if (param := vars(module).get(key) if param is None else param) is not None:
            yield key, param


def _own_modules(
    unit: UnitSurvey, selected: dict[nn.Module, Any], ignored: set[nn.Module]
) -> Iterator[nn.Module]:
    seen, stack = {unit.module}, [unit.module]
    while stack:
        module = stack.pop()
        if module not in ignored:
            yield module
        found = []
        for name, child in module._modules.items():
            if child in selected or isinstance(child, UnitModule):
                unit.inner.append(Slot(module, name))
            elif child is not None and child not in seen:
                seen.add(child)
                found.append(child)
        stack += reversed(found)
