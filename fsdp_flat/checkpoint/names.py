"""The parameters of a model, sharded or not, under the plain model's names."""

from typing import Any, NamedTuple

import torch
from torch import nn

from .._construction.survey import join_names, named_modules, own_parameters
from .._runtime.unit import handles_of, units_in
from .._storage.flat_param import FlatParamHandle, params_of
from ..optim import WholeOptimizer


class Place(NamedTuple):
    """Where a sharded parameter lies."""

    handle: FlatParamHandle
    number: int
    #: The rank that has all of its optimizer state, for an optimizer that does not cut that into pieces.
    owner: int | None


def owners_of(optimizer: Any) -> dict[int, int]:
    """By id, the owner of each parameter of an optimizer from `fsdp_flat.optim`. Others have none."""
    if not isinstance(optimizer, WholeOptimizer):
        return {}
    return {id(p): optimizer.owner_of(p) for p in params_of(optimizer)}


def uncompiled(name: str) -> str:
    """A name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class Names:
    """Originals are the parameters that the plain model has. A tied one goes by its first name."""

    def __init__(self, model: nn.Module, optimizer: Any = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
        self.units = units_in(model)
        self.handles = handles_of(self.units)
        for handle in self.handles:
            handle.has_moved()  # notices parameters that were replaced
        self.owners = owners_of(optimizer)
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
