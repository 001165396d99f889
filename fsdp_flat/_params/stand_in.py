"""The classes of a sharded parameter and of what is computed from it, whenever no whole weight is bound.

A stand-in holds this rank's piece, and shows the whole tensor's shape. Each operation on it takes one of two
paths. `on_pieces` runs those that need no other rank's elements, and `on_wholes` gathers for the rest. In a
forward, all take the second. Our own code runs under `without_torch_function`, and sees plain pieces.
"""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._base import _torch
from ..errors import ShardedError
from . import attributes, on_pieces, on_wholes
from .operators import operator_of, tensors_in
from .place import COPY_REFUSAL, IN_STEP, Context, Origin, Place, Role, Sharded, is_hidden, local_of
from .weight import grad_of, same_parameter, set_grad

#: Keeps a step from changing a tensor's class in the middle of another thread's operation on it.
_CLASSES = threading.RLock()


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operator = operator_of(func)
    with _torch.without_torch_function():
        if (result := attributes.run(operator, func, args, kwargs)) is not NotImplemented:
            return result
    with _torch.without_torch_function(), _CLASSES:
        tensors = tensors_in(args, kwargs)
        sharded = [each for each in tensors if isinstance(each, Sharded)]
        if not sharded:  # another thread's step has just made it plain
            return func(*args, **kwargs)
        context = sharded[0]._origin.place.context()
        uses_weights = operator.name != ".grad=" and any(map(on_wholes.is_weight, sharded))
        if context is not Context.FORWARD or not uses_weights:
            result = on_pieces.run(operator, func, args, kwargs, tensors, context)
            if result is not NotImplemented:
                return result
    if operator.foreach and len(args[0]) > 1:
        return _one_by_one(func, args, kwargs)
    return on_wholes.run(operator, func, args, kwargs, tensors, context)


def _one_by_one(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    results = [
        func(*(each[at : at + 1] if isinstance(each, list | tuple) else each for each in args), **kwargs)
        for at in range(len(args[0]))
    ]
    return None if results[0] is None else tuple(result[0] for result in results)


class ShardedValue(Sharded, torch.Tensor):
    """The `.data` or `.grad` of a sharded parameter, or what was computed from those."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `zero_grad` makes these two calls for every parameter, and they need no sorting.
        if (func == grad_of or (func == set_grad and args[1] is None)) and not args[0]._origin.acts_whole:
            with _torch.without_torch_function():
                return func(*args) if args[1:] else attributes.gradient_of(args[0])
        return dispatch(func, args, kwargs or {})

    def to_local(self) -> torch.Tensor:
        """This rank's piece as a plain tensor, which shares its memory. It may be empty."""
        with _torch.without_torch_function():
            return torch.Tensor.as_subclass(local_of(self), torch.Tensor)

    def _mark(self, tensor: Any, origin: Origin) -> Any:
        if type(tensor) in (torch.Tensor, ShardedValue):
            tensor._origin, tensor.__class__ = origin, ShardedValue
            if origin.role is Role.ALIAS:
                origin.place.aliases[id(tensor)] = tensor
        return tensor

    def set_(self, source: Any = None, *args: Any, **kwargs: Any) -> Any:
        """torch does not dispatch this one. A parametrization begins by setting its tensor to itself."""
        if source is not self or is_hidden(self):
            raise ShardedError(
                f"set_ cannot give {self._origin.place.name} other memory, as it is sharded. Parametrize it "
                "before wrapping, or set its `.data`."
            )
        return self

    def __eq__(self, other: Any) -> Any:
        return same_parameter(self, other) or super().__eq__(other)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        with _torch.without_torch_function():
            if self._origin.role is Role.VIEW:
                return repr(self.to_local())
            held = "" if is_hidden(self) else f", of which this rank holds\n{self.to_local().detach()!r}"
            kind = "parameter" if isinstance(self, nn.Parameter) else "tensor"
            return f"Sharded {kind} of shape {tuple(self._origin.shape)} and dtype {self.dtype}{held}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor: the piece, unless this counts as the whole."""
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        copy = self._plain()
        copy.data = copy.data.clone()
        origin = self._origin
        if origin.acts_whole or origin.place.index is None or isinstance(copy, nn.Parameter):
            return copy
        return self._mark(
            copy, origin._replace(role=Role.DERIVED if on_wholes.is_weight(self) else origin.role)
        )

    def _plain(self) -> Any:
        tensor: Any = self
        if self._origin.acts_whole:
            if is_hidden(self) and self._origin.place.context() is not Context.FORWARD:
                raise ShardedError(COPY_REFUSAL)
            values = torch.stack([tensor.detach()])[0]
        else:
            values = self.to_local().detach()
        trains = tensor.requires_grad
        return (
            nn.Parameter(values, trains) if isinstance(self, nn.Parameter) else values.requires_grad_(trains)
        )


class ShardedParameter(ShardedValue, nn.Parameter):
    """A parameter of which this rank holds a piece."""


@functools.cache
def _sharded_class(kind: type) -> type:
    if kind in (nn.Parameter, ShardedValue):  # `nn.Parameter` keeps the class of a stand-in that it is given
        return ShardedParameter
    return type(kind.__name__, (ShardedParameter, kind), {})


def make_stand_in(param: Any, place: Place, hidden: bool = False) -> None:
    """Make a parameter a stand-in, in place. A `hidden` one has left its values to a flat parameter."""
    param._origin = Origin(place, Role.PARAMETER, acts_whole=hidden)
    if not isinstance(param, ShardedParameter):
        param.__class__ = _sharded_class(param.__class__)


def make_plain(param: Any) -> None:
    """Undo `make_stand_in`, for a parameter that is whole again, or has left its model."""
    if isinstance(param, ShardedParameter):
        param.__class__ = plain_class(param)
    vars(param).pop("_origin", None)


def plain_class(param: torch.Tensor) -> Any:
    """The class that a parameter had before it was sharded."""
    kind = type(param)
    return (
        nn.Parameter
        if kind is ShardedParameter
        else kind.__bases__[1]
        if isinstance(param, Sharded)
        else kind
    )


def suspend(params: Iterable[Any]) -> None:
    """Have parameters and their gradients be plain pieces until `resume`, as an optimizer's kernels need."""
    with _CLASSES:
        for param in params:
            kind: Any = type(param)
            if issubclass(kind, ShardedValue) and not is_hidden(param):
                IN_STEP[id(param)] = param, kind
                param.__class__ = torch.Tensor if kind is ShardedValue else plain_class(param)
            if (grad := param.grad).__class__ is ShardedValue:
                grad.__class__ = torch.Tensor  # type: ignore[assignment]
                del grad._origin


def is_suspended() -> bool:
    return bool(IN_STEP)


def suspended() -> list[Any]:
    return [param for param, _ in IN_STEP.values()]


def resume() -> None:
    with _CLASSES:
        for param, kind in list(IN_STEP.values()):
            if "_origin" in vars(param):
                param.__class__ = kind
        IN_STEP.clear()
