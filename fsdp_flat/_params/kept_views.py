"""Views of a weight that a module took before it was wrapped, as in `self.row = self.weight[0]`.

The weight leaves their memory, so they become stand-ins, which take the view anew whenever they are used.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .place import Origin, Role, Sharded

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_buffers"}


@contextlib.contextmanager
def following_views(module: nn.Module) -> Iterator[None]:
    """Around wrapping."""
    held: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for tensor in _held_tensors(module) if isinstance(module, nn.Module) else ():
        held[_torch.storage_id(tensor)].append(tensor)
    views: list[Any] = [
        (tensor, param, int(tensor.storage_offset() - param.storage_offset()))
        for param in (module.parameters() if held else ())
        if type(param) is nn.Parameter and param.layout is torch.strided and param.requires_grad
        for tensor in held.get(_torch.storage_id(param), ())
        if tensor.dtype == param.dtype and param.is_contiguous()
    ]
    yield
    for tensor, param, offset in views:
        last = offset + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if isinstance(param, Sharded) and 0 <= offset <= last < (place := param._origin.place).shape.numel():
            recipe = tensor.shape, tensor.stride(), offset
            param._mark(tensor, Origin(place, Role.VIEW, acts_whole=True, recipe=recipe))


def _held_tensors(root: nn.Module) -> Iterator[torch.Tensor]:
    """In the modules' attributes and buffers, and in lists, tuples and dicts there."""
    for module in root.modules():
        for name in vars(module).keys() - _OF_EVERY_MODULE:
            held = vars(module)[name]
            items = (
                held.values() if isinstance(held, dict) else held if type(held) in (list, tuple) else [held]
            )
            yield from (item for item in items if type(item) is torch.Tensor and _torch.has_storage(item))
