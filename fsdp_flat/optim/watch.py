"""Judges an optimizer from outside torch by what each of its real steps does with the pieces.

A few parameters and their state get a class that sees every operation on them, and on what is computed from
them. One that needs the whole tensor, such as a norm, is noted. If the optimizer goes on to write a parameter
without having talked to the other ranks since, that write is refused. Nothing runs twice.
"""

import functools
import operator
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._base import _torch
from .._params import stand_in
from .._params.operators import Kind, Operator, operator_of, tensors_in
from .._params.place import Place
from .fit import CURE

#: These only move elements about, as an optimizer that packs or blocks its state does.
_REARRANGING = re.compile(
    r"getitem|cat|concat|stack|split|split_with_sizes|chunk|unbind|narrow|(un)?squeeze|pad|expand|set"
    r"|view_as_(real|complex)|(un)?flatten_dense_tensors|\.(data|grad)=|format|deepcopy|reduce_ex"
)
_DIMENSIONS = ("dim", "ndimension", ".ndim")


class Watch:
    """One step. The parameters must have been suspended."""

    def __init__(
        self,
        optimizer: Optimizer,
        places: dict[torch.Tensor, Place],
        refusal: Callable[[str, bool], Exception],
    ) -> None:
        """`refusal(finding, wrote)` makes the error."""
        self._refusal, self._thread = refusal, threading.get_ident()
        self._finding: tuple[str, int] | None = None  # and how many collectives there had been
        self._wrote = False
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._addresses: set[int] = set()
        for place in places.values():  # for stand-ins that the optimizer keeps outside its `state`
            place.watch = weakref.ref(self)
        for param in _chosen(optimizer, places):
            self._addresses.add(param.data_ptr())
            state = [each for each in optimizer.state.get(param, {}).values() if torch.is_tensor(each)]
            for each in param, param.grad, *(each for each in state if each.shape == param.shape):
                self._add(each, places[param])

    def end(self) -> None:
        """Make all tensors plain again, and refuse a statistic that may go into a later step."""
        self._release()
        self._judge()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        found, tensors = operator_of(func), tensors_in(args, kwargs)
        watched = [each for each in tensors if isinstance(each, _Watched)]
        place = watched[0]._place
        written = kwargs.get("out", args[0] if found.in_place or found.name == ".data=" else None)
        if any(each.data_ptr() in self._addresses for each in tensors_in([written], {})):
            self._judge()
            self._wrote = True
        if whole_only := _needs_whole(found, func, args, place):
            self.note(found.name, place)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError):  # a piece has not the shape that it expects
            self._judge()
            raise
        if found.name == ".shape":
            return torch.Size(_Side(side, self, place) for side in result)
        if found.kind is Kind.SHAPE and isinstance(result, int):
            return _Side(result, self, place)
        if found.kind is Kind.COUNT and found.name != ".nbytes":
            return _Count(result, self, place)
        if found.foreach and not whole_only:
            rows = zip(*(each for each in args if isinstance(each, list | tuple)), strict=False)
            for row, each in zip(rows, result or (), strict=False):
                for source in [item for item in row if isinstance(item, _Watched)][:1]:
                    self._add(each, source._place)
        elif not whole_only and found.kind is not Kind.ATTRIBUTE:
            for each in tensors_in([result], {}):
                self._add(each, place)
        return result

    def note(self, operation: str, place: Place) -> None:
        finding = f"`{operation.lstrip('.')}` of a piece of {place.name}"
        if threading.get_ident() == self._thread:  # another may be logging norms
            self._finding = finding, _torch.collectives_launched()

    def _add(self, tensor: Any, place: Place) -> None:
        if type(tensor) is torch.Tensor or (
            isinstance(tensor, nn.Parameter) and not isinstance(tensor, _Watched)
        ):
            self._tensors[id(tensor)] = tensor
            vars(tensor).update(_watch=self, _place=place)
            tensor.__class__ = _watched(tensor.__class__)

    def _release(self) -> None:
        for tensor in list(self._tensors.values()):
            _unwatch(tensor)

    def _judge(self) -> None:
        if self._finding is not None:
            (finding, launched), self._finding = self._finding, None
            if _torch.collectives_launched() == launched:
                self._release()
                raise self._refusal(finding, self._wrote)


def _chosen(optimizer: Optimizer, places: dict[torch.Tensor, Place]) -> Iterator[torch.Tensor]:
    """The pieces that are not whole, and each group's first, so that a refusal comes before its update."""
    for group in optimizer.param_groups:
        params = [param for param in group["params"] if param in places and param.grad is not None]
        for number, param in enumerate(params):
            if not number or not (piece := places[param].piece) or not piece.whole:
                yield param


def _needs_whole(found: Operator, func: Any, args: Any, place: Place) -> bool:
    if found.name in _DIMENSIONS:  # a flat parameter has one, whatever the weights in it have
        return place.index is None and any(len(shape) != 1 for shape in place.cut.layout.shapes)
    if found.kind is Kind.POINTWISE:
        return any(isinstance(each, _Side) for each in args)
    if found.name in ("getitem", "setitem") and hasattr(args[0], "_watch"):
        by_position = not torch.is_tensor(args[1]) and args[1] not in (..., slice(None), (), None)
        return by_position and (found.in_place or args[0].ndim > 1)  # blocks are cut from flat tensors
    if found.name == "len":  # Python turns the answer into a plain number
        return True
    if found.name in ("max", "min") and len(args) == 2 and torch.is_tensor(args[1]):
        return False
    # Another library's kernel is taken to be elementwise, as those of its fused optimizers are.
    opaque = not str(getattr(func, "_qualified_op_name", getattr(func, "_name", "aten"))).startswith("aten")
    unseen = found.kind in (Kind.REDUCTION, Kind.EXPORT, Kind.OTHER)  # NumPy may take any statistic
    return unseen and not opaque and not _REARRANGING.fullmatch(found.name)


class _Watched:
    _watch: Watch
    _place: Place

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        with _torch.without_torch_function():
            if torch.compiler.is_compiling():  # the compiler is looking at its inputs
                return func(*args, **(kwargs or {}))
            watched = [each for each in tensors_in(args, kwargs or {}) if isinstance(each, _Watched)]
            for each in watched:
                if not (stand_in.is_suspended() and "_watch" in vars(each)):
                    _unwatch(each)  # left over from a step that failed, or the result of a compiled graph
            if first := [each for each in watched if isinstance(each, _Watched)][:1]:
                return first[0]._watch.run(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))


@functools.cache
def _watched(kind: type) -> type:
    return type(kind.__name__, (_Watched, kind), {})


_WatchedTensor = _watched(torch.Tensor)


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `torch.compile` records for an operation. Later steps run its graph, so it is judged now."""
    _refuse_if_whole(func)
    with torch._C.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs)
        return result.as_subclass(_WatchedTensor) if type(result) is torch.Tensor else result


def _refuse_if_whole(func: Any) -> bool:
    found = operator_of(func)
    if found.kind is Kind.REDUCTION and found.name not in ("max", "min"):
        raise RuntimeError(
            f"A compiled optimizer needs whole tensors: it took `{found.name}` of a piece. {CURE}"
        )
    return True


vars(_refuse_if_whole)["_dynamo_marked_constant"] = True  # `assume_constant_result`, without importing dynamo


def _unwatch(tensor: Any) -> None:
    if isinstance(tensor, _Watched):
        tensor.__class__ = type(tensor).__bases__[1]
    for name in "_watch", "_place":
        vars(tensor).pop(name, None)


class _Side(int):
    """The length of a side of a piece. It may go to a factory, but it is not the whole's to compute with."""

    watch: Watch
    place: Place

    def __new__(cls, length: int, watch: Watch, place: Place) -> "_Side":
        self = super().__new__(cls, length)
        self.watch, self.place = watch, place
        return self

    def __reduce__(self) -> Any:
        return int, (int.__index__(self),)


def _noting(name: str) -> Callable[..., Any]:
    def method(self: _Side, *others: Any) -> Any:
        self.watch.note("numel" if isinstance(self, _Count) else "shape", self.place)
        return getattr(int, name)(self, *others)

    return method


for _name in "float", "mul", "rmul", "truediv", "rtruediv", "pow", "add", "radd":
    setattr(_Side, f"__{_name}__", _noting(f"__{_name}__"))


class _Count(_Side):
    """A piece's number of elements. It compares as the whole's does, so that a test for size goes alike."""

    # Whole numbers go into the sizes of blocks.
    __mul__ = __rmul__ = int.__mul__
    __add__ = __radd__ = int.__add__
    __truediv__ = int.__truediv__


def _comparing(compare: Callable[[int, Any], bool]) -> Callable[..., bool]:
    return lambda self, other: compare(self.place.shape.numel(), other)


for _comparison in operator.lt, operator.le, operator.gt, operator.ge:
    setattr(_Count, f"__{_comparison.__name__}__", _comparing(_comparison))
