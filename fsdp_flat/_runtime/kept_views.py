"""Views of a weight that a module keeps in an attribute, as in `self.row = self.weight[0]`.

In a plain model such a view shows the weight as it is now. Here the weight has left that memory, when it was
wrapped or when its call ended. So the view is made anew from the whole weight whenever a forward uses it.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .._base import _torch
from .._params import bindings
from .._params.placeholder import describes, operation_name
from .._params.weight import Weight
from .._storage.flat_param import FlatParamHandle, handle_of
from .unit import modules_in
from .watching import computing

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_buffers"}


class KeptViews:
    """Finds the views that a forward has kept."""

    def __init__(self) -> None:
        #: Whether the running forward has used a view that an earlier one kept.
        self.used = False
        self._copies = WeakIdKeyDictionary()  # by storage, the handle and dtype that it was last gathered for

    def note_copy(self, handle: FlatParamHandle) -> None:
        """The running forward computes from the handle's gathered copy."""
        gather = handle.gather
        assert gather is not None
        self._copies[gather.buffer.memory.untyped_storage()] = weakref.ref(handle), gather.dtype

    def end_forward(self, module: nn.Module) -> bool:
        """Follow the new views. Returns whether it used old ones too, as when each hands one to the next."""
        kept = [self._follow_if_a_view(each) for each in _held_tensors(module)] if self._copies else ()
        self._copies.clear()
        used, self.used = self.used, False
        return used and any(kept)

    def _follow_if_a_view(self, tensor: Any) -> bool:
        reference, dtype = self._copies.get(tensor.untyped_storage(), (None, None))
        if not (tensor.dtype == dtype and (handle := reference()) and tensor.numel()):
            return False
        index = handle.layout.param_at(tensor.storage_offset())
        return _follow(tensor, handle, index, tensor.storage_offset() - handle.layout.offsets[index])


KEPT_VIEWS = KeptViews()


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


def _held_tensors(root: nn.Module) -> Iterator[torch.Tensor]:
    """In the modules' attributes and buffers, and in lists, tuples and dicts there."""
    for module in modules_in(root):
        for name in vars(module).keys() - _OF_EVERY_MODULE:
            held = vars(module)[name]
            items = (
                held.values() if isinstance(held, dict) else held if type(held) in (list, tuple) else [held]
            )
            for item in items:
                if type(item) in (torch.Tensor, Weight) and _torch.has_storage(item):
                    yield item


class _KeptView(torch.Tensor):
    """A view of memory that a weight has left."""

    #: The weight's bindings and index, and the view's shape, stride, offset and `requires_grad`.
    _source: tuple[Callable[[], bindings.Bindings | None], int, Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if computing() and not describes(operation_name(func)):
            args, kwargs = tree_map_only(cls, cls._renewed, (args, kwargs))
        with _torch.without_torch_function():
            return func(*args, **kwargs)

    def _renewed(self) -> torch.Tensor:
        find, index, (shape, stride, offset, differentiable) = self._source
        if (shown := find()) is None:
            return self
        KEPT_VIEWS.used = True
        weight = shown.whole(index) if differentiable else shown.whole(index).detach()
        return weight.as_strided(shape, stride, weight.storage_offset() + offset)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()
