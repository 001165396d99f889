"""Checks that are too slow for every step, and so cover a model's first calls of each kind.

They find what autograd's version counters miss: writes through NumPy or `.data`, and views of a gathered
copy that a module keeps for later.
"""

import collections
import contextlib
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from . import _torch, bindings
from .checksum import bit_sums, checksum
from .flat_param import FlatParamHandle, handle_of
from .unit import Unit
from .watching import WATCH, computing
from .weight import Weight

_CALLS = 2  # the very first may only set things up
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_buffers"}


class FirstCalls:
    def __init__(self) -> None:
        #: Whether the running forward is checked.
        self.active = False
        #: The `_shard_sums` of the handles that ran, until a backward begins.
        self.awaited: weakref.WeakKeyDictionary[FlatParamHandle, list[int]] = weakref.WeakKeyDictionary()
        self._counts: weakref.WeakKeyDictionary[Unit, dict[Hashable, int]] = weakref.WeakKeyDictionary()
        self._ran: dict[FlatParamHandle, None] = {}
        self._copies = WeakIdKeyDictionary()  # by storage, the handle and dtype that it was last gathered for
        #: Whether the running forward has used a view that an earlier one kept.
        self.used_a_view = False
        self._kind: Hashable = None

    def begin(self, unit: Unit, function: Callable[..., Any]) -> None:
        """An outermost call has gathered its unit, and is about to run."""
        if unit not in self._counts:
            self._counts[unit] = collections.Counter()
        counts = self._counts[unit]
        name = None if isinstance(function, nn.Module) else getattr(function, "__name__", "")
        summoned = bool(unit.family) and unit.family[0].summoned
        self._kind = kind = name, summoned, unit.module.training, torch.is_grad_enabled()
        self.active = counts[kind] < _CALLS
        if self.awaited:
            for handle in unit.family:
                self.awaited.pop(handle, None)
        if self.active:
            counts[kind] += 1
            WATCH.start(unit.family)
            for handle in unit.family:
                if shown := handle.bindings():
                    shown.find_annotations()
        elif WATCH.met:
            WATCH.start(WATCH.met)

    def before_call(self, handles: list[FlatParamHandle]) -> list[int]:
        for handle in handles:
            assert handle.gather is not None
            self._ran[handle] = None
            self._copies[handle.gather.buffer.memory.untyped_storage()] = (
                weakref.ref(handle),
                handle.gather.dtype,
            )
        return list(map(_checksum, handles))

    def after_call(self, handles: list[FlatParamHandle], before: list[int]) -> None:
        """Have a write count as one that autograd saw, which the end of the call refuses and undoes."""
        for handle, old in zip(handles, before, strict=True):
            if _checksum(handle) != old:
                torch.autograd.graph.increment_version(handle.views()[0])

    def end(self, unit: Unit, failed: bool) -> None:
        ran, self._ran, self.active = self._ran, {}, False
        kept = [self._follow_if_a_view(each) for each in _held_tensors(unit.module)] if self._copies else ()
        self._copies.clear()
        # What was refused must be refused again, and views that each forward hands to the next be found.
        if failed or (self.used_a_view and any(kept)):
            self._counts[unit][self._kind] = 0
        self.used_a_view = False
        for handle in ran if torch.is_grad_enabled() and not failed else ():
            self.awaited[handle] = _shard_sums(handle)

    def before_backward(self, retain_graph: bool) -> None:
        """Have a write since the forward count too. Some ranks' backward would see it, and some not."""
        for handle, before in list(self.awaited.items()):
            now = before if handle.summoned else _shard_sums(handle)
            changed = [
                param for param, old, new in zip(handle.params, before, now, strict=True) if old != new
            ]
            torch.autograd.graph.increment_version(changed)
        if not retain_graph:
            self.awaited.clear()

    def _follow_if_a_view(self, tensor: Any) -> bool:
        reference, dtype = self._copies.get(tensor.untyped_storage(), (None, None))
        if not (tensor.dtype == dtype and (handle := reference()) and tensor.numel()):
            return False
        index = handle.layout.param_at(tensor.storage_offset())
        return _follow(tensor, handle, index, tensor.storage_offset() - handle.layout.offsets[index])


FIRST_CALLS = FirstCalls()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Around work that makes lasting objects for each unit, which Python would walk again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def following_views(module: nn.Module) -> Iterator[None]:
    """Around wrapping, which moves the parameters away from under the views that the modules hold."""
    held: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for tensor in _held_tensors(module) if isinstance(module, nn.Module) else ():
        held[_torch.storage_id(tensor)].append(tensor)
    views = [
        (tensor, param, int(tensor.storage_offset() - param.storage_offset()))
        for param in (module.parameters() if held else ())
        if type(param) is nn.Parameter and param.layout is torch.strided and handle_of(param) is None
        for tensor in held.get(_torch.storage_id(param), ())
        if tensor.dtype == param.dtype and param.is_contiguous()
    ]
    yield
    for tensor, param, offset in views:
        last = offset + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if handle := handle_of(param):
            index = handle.index_of(param)
            if 0 <= offset <= last < handle.layout.numels[index]:
                _follow(tensor, handle, index, offset)


def _follow(tensor: Any, handle: FlatParamHandle, index: int, offset: int) -> bool:
    if trains := handle.trainable()[index]:
        view = tensor.shape, tensor.stride(), offset, tensor.requires_grad
        tensor._source, tensor.__class__ = (handle.bindings, index, view), _KeptView
    return trains


def _checksum(handle: FlatParamHandle) -> int:
    assert handle.gather is not None
    with _torch.without_dispatch_modes():  # a selective checkpoint would expect these operations again
        whole: Any = handle.gather.buffer.flat(handle.gather.dtype, handle.layout.numel)
        return checksum([whole])


def _shard_sums(handle: FlatParamHandle) -> list[int]:
    with _torch.without_dispatch_modes():  # a compiler runs backwards on fake tensors
        return bit_sums(handle.params)


def _held_tensors(root: nn.Module) -> Iterator[torch.Tensor]:
    """In the modules' attributes and buffers, and in lists, tuples and dicts there."""
    for module in root.modules():
        for name in vars(module).keys() - _OF_EVERY_MODULE:
            held = vars(module)[name]
            items = (
                held.values() if isinstance(held, dict) else held if type(held) in (list, tuple) else [held]
            )
            for item in items:
                if type(item) in (torch.Tensor, Weight) and _torch.has_storage(item):
                    yield item


class _KeptView(torch.Tensor):
    """A view of memory that a weight has left. In a plain model it would show the weight as it is now."""

    _source: tuple[Callable[[], bindings.Bindings | None], int, Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if computing() and not bindings.describes(bindings.operation_name(func)):
            args, kwargs = tree_map_only(cls, cls._renewed, (args, kwargs))
        with _torch.without_torch_function():
            return func(*args, **kwargs)

    def _renewed(self) -> torch.Tensor:
        find, index, (shape, stride, offset, differentiable) = self._source
        if (shown := find()) is None:
            return self
        FIRST_CALLS.used_a_view = True
        weight = shown.whole(index) if differentiable else shown.whole(index).detach()
        return weight.as_strided(shape, stride, weight.storage_offset() + offset)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()
