"""`Placeholder`: what stands for a parameter that has become part of a flat parameter."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base import _torch
from ..errors import ShardedError

CURE = (
    "Use it in the forward of the unit that holds it, or inside "
    "`with FullyShardedDataParallel.summon_full_params(model):` on all ranks."
)
COPY_REFUSAL = (
    "A sharded model cannot be deep-copied or pickled, as this rank holds only its shards. Use "
    "state_dict() and load_state_dict() on the wrapper, or copy the module before you wrap it."
)


_DESCRIPTIVE = frozenset(
    {"__len__", "__hash__", "dim", "ndimension", "numel", "nelement", "size", "element_size"}
    | {"is_floating_point", "is_complex", "get_device", "register_hook"}
)
_VIEWS = frozenset(["data", "T", "mT", "H", "mH", "real", "imag"])


def operation_name(func: Any) -> str:
    """What `__torch_function__` was called for: "add", or for an attribute ".shape" or ".data="."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return f".{getattr(func.__self__, '__name__', '')}{'=' * (name == '__set__')}"
    return name


def describes(operation: str) -> bool:
    """Whether an operation only asks about a tensor, and needs none of its values."""
    if operation.startswith("."):
        return not operation.endswith("=") and operation[1:] not in _VIEWS
    return operation in _DESCRIPTIVE


def asks_type(operation: str, args: Any, kwargs: Any) -> bool:
    """Whether it is `type()` with nothing to cast to, which printing a `ParameterList` calls."""
    return operation == "type" and len(args) == 1 and not kwargs


def access(operation: str, weight: torch.Tensor, *value: Any) -> Any:
    """Get or set an attribute by its name, as torch's own descriptor would pass over `Weight.data`."""
    name = operation.strip(".=")
    return setattr(weight, name, *value) if value else getattr(weight, name)


class Placeholder(nn.Parameter):
    """What a parameter becomes under `use_orig_params=False`: it has a shape, but no values."""

    # `Bindings.hide` sets these.
    _bindings: "weakref.ref[Any]"
    _index: int
    _name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in (".grad", ".grad=", "register_post_accumulate_grad_hook"):
            raise ShardedError(
                f"`{args[0]._label()}` has no gradient of its own, as it is now part of a flat parameter. "
                "Take model.parameters() and build the optimizer after wrapping, read gradients inside "
                "summon_full_params(model, with_grads=True), or wrap with use_orig_params=True."
            )
        if name in (".requires_grad", ".requires_grad=", "requires_grad_"):
            trains = args[0]._trains()
            if name != ".requires_grad" and trains != [*args[1:], *kwargs.values(), True][0]:
                raise ShardedError(
                    f"`{args[0]._label()}` cannot be frozen or unfrozen alone, as it is part of a flat "
                    "parameter. Do that before wrapping, or to a whole unit, or wrap with "
                    "use_orig_params=True."
                )
            return trains if name == ".requires_grad" else args[0]
        if describes(name) or asks_type(name, args, kwargs):
            with _torch.without_torch_function():
                return func(*args, **kwargs)
        if not any(isinstance(leaf, Placeholder) for leaf in tree_leaves((args, kwargs))):
            raise ShardedError(f"A sharded parameter was passed to {name}. {CURE}")
        args, kwargs = tree_map_only(Placeholder, Placeholder._whole, (args, kwargs))
        return access(name, *args) if name.startswith(".") else func(*args, **kwargs)

    def note_cast(self, cast: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Its module is being cast. The next call checks that the flat parameter was, too."""
        if bindings := self._bindings():
            before = bindings.casts.get(self._index, self.dtype)
            if (after := cast(torch.empty(0, dtype=before)).dtype) != before:
                bindings.casts[self._index] = after

    def _whole(self) -> torch.Tensor:
        bindings = self._bindings()
        if bindings is None:
            raise not_here(self._name)
        return bindings.whole(self._index)

    def _label(self) -> str:
        bindings = self._bindings()
        return bindings.names[self._index] if bindings else self._name

    def _trains(self) -> bool:
        bindings = self._bindings()
        return bindings is not None and bindings.owner.trainable()[self._index]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)} and dtype {self.dtype}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        bindings = self._bindings()
        if bindings is None or bindings.shown is None:
            raise ShardedError(COPY_REFUSAL)
        return self._whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._whole().__deepcopy__(memo)


def not_here(name: str) -> ShardedError:
    return ShardedError(f"The parameter `{name}` is sharded, and its values are not here. {CURE}")
