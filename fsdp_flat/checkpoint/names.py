"""The parameters of a model, sharded or not, under the plain model's names."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._construction.survey import join_names, named_modules, own_parameters
from .._runtime.unit import Unit, UnitModule, handles_of, modules_in, units_in
from .._storage.flat_param import FlatParamHandle, handle_of, params_of
from .ranks import groups_of
from .values import Extent

#: The unit of each plain module that lies in one.
UNITS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Unit]]" = weakref.WeakKeyDictionary()


class Place(NamedTuple):
    """Where a sharded parameter lies."""

    handle: FlatParamHandle
    number: int
    #: The rank that has all of its optimizer state, for an optimizer that does not cut that into pieces.
    owner: int | None

    @property
    def is_elsewhere(self) -> bool:
        """Whether this rank has none of the parameter's optimizer state."""
        cut = self.handle.cut
        if self.owner is not None:
            return self.owner != cut.rank
        return not cut.own.pieces[self.number].numel and cut.layout.numels[self.number] > 0

    def extent(self, shape: Sequence[int]) -> Extent:
        """This rank's part of a value. Only an owner's may have another `shape` than the parameter."""
        if self.owner is None:
            return Extent.of(self.handle, self.number)
        return Extent.owned(self.handle, self.owner, shape)


def unit_around(module: nn.Module) -> Unit | None:
    return UNITS[module]() if module in UNITS else None


def own_handles(module: nn.Module) -> list[FlatParamHandle]:
    """The handles of the parameters that a module holds itself."""
    return [handle for _, param in own_parameters(module) if (handle := handle_of(param))]


def handles_in(module: nn.Module) -> list[FlatParamHandle]:
    """The handles of all parameters in a module, which may be a wrapper, lie inside one, or hold some."""
    if isinstance(module, UnitModule):
        return handles_of(units_in(module))
    found = [
        h
        for m in modules_in(module)
        for h in (m._unit.handles if isinstance(m, UnitModule) else own_handles(m))
    ]
    return list(dict.fromkeys(found))


def uncompiled(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class Names:
    """Originals are the parameters that the plain model has. A tied one goes by its first name."""

    def __init__(self, model: nn.Module, optimizer: Any = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
        self.units = units_in(model)
        self.handles = handles_in(model)
        #: The groups of the ranks that hold the model.
        self.groups = groups_of([*self.units, *self.handles])
        for handle in self.handles:
            handle.has_moved()  # notices parameters that were replaced
        #: By id, the rank that has a parameter's state, for an optimizer from `fsdp_flat.optim`.
        self.owners: dict[int, int] = {}
        if hasattr(optimizer, "owner_of"):
            self.owners = {id(param): optimizer.owner_of(param) for param in params_of(optimizer)}
        self._places = {
            id(param): Place(handle, index, self.owners.get(id(param)))
            for handle in self.handles
            for index, param in enumerate(handle.originals)
        }
        self._flat = {id(h.params[0]): h for h in self.handles if not h.use_orig_params}
        #: The original under each name, tied ones under several.
        self.originals: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        for prefix, module in named_modules(model, every_name=True):
            for key, param in own_parameters(module):
                if id(param) not in self._flat:
                    name = uncompiled(join_names(prefix, key))
                    self.originals[name] = param
                    self._names.setdefault(id(param), name)

    def of(self, param: torch.Tensor) -> list[str]:
        """The names behind an optimizer's parameter. There are none if it is not this model's."""
        originals = self._flat[id(param)].originals if id(param) in self._flat else [param]
        return [self._names[id(each)] for each in originals if id(each) in self._names]

    def flat_handle(self, param: torch.Tensor) -> FlatParamHandle | None:
        return self._flat.get(id(param))

    def canonical(self, name: str) -> str | None:
        """The first name of the parameter that has this one."""
        return self._names.get(id(self.originals.get(uncompiled(name))))

    def place(self, name: str) -> Place | None:
        return self._places.get(id(self.originals.get(name)))

    def is_frozen(self, name: str) -> bool:
        place = self.place(name)
        flat = place is not None and not place.handle.use_orig_params
        return not (place.handle.params[0] if place and flat else self.originals[name]).requires_grad
