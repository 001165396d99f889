"""Works out a model's units and flat parameters, without touching it and without other ranks."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .bindings import Slot
from .flat_param import handle_of
from .tensor_parallel import split_over
from .unit import WRAPPED, UnitModule

#: Levels that wrappers add to a model, which its names leave out.
_TRANSPARENT = (WRAPPED, "_checkpoint_wrapped_module")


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
    #: The unit's own modules, parents first: all down to the next unit or ignored module.
    modules: list[nn.Module] = field(default_factory=list)
    #: Where the units directly inside it are, whether they are wrapped already or will be.
    inner: list[Slot] = field(default_factory=list)
    own: list[Claim] = field(default_factory=list)
    #: Parameters tied to one that an earlier unit owns.
    borrowed: list[Claim] = field(default_factory=list)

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
    """One entry for each selected module, in that order, and a last one for the root."""
    names: dict[nn.Module, str] = {}
    for name, module in named_modules(root):
        names.setdefault(module, name)
    units = [UnitSurvey(module, names[module]) for module in (*selected, root)]
    owners: dict[int, Claim] = {}
    for number, unit in enumerate(units):
        claims: dict[int, Claim] = {}
        for module in _own_modules(unit, selected, ignored_modules):
            unit.modules.append(module)
            for name, param in module._parameters.items():
                # A module that is shared with a wrapped unit has placeholders beside `_parameters`.
                param = vars(module).get(name) if param is None else param
                if param is None or param in ignored_params:
                    continue
                if id(param) not in claims:
                    claim = claims[id(param)] = Claim(param, join_names(names[module], name))
                    owner = owners.setdefault(id(param), claim)
                    owner.users.append(number)
                    (unit.own if owner is claim and handle_of(param) is None else unit.borrowed).append(claim)
                claims[id(param)].slots.append(Slot(module, name))
    return units


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, parents first, under its name in the plain model."""
    seen, stack = set(), [("", root)]
    while stack:
        name, module = stack.pop()
        if module not in seen:
            seen.add(module)
            yield name, module
            children = reversed(module._modules.items())
            stack += [(join_names(name, key), child) for key, child in children if child is not None]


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
