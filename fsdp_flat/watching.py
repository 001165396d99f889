"""Pieces under watch, while code runs that may take them for whole weights.

Computing with one gathers its unit, or is refused. Writing it, or going through `.data`, acts on the piece.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from . import _torch, bindings
from .flat_param import FlatParamHandle, handle_of

WATCHED: list[nn.Parameter] = []
_ON_THE_PIECE = re.compile(
    r"(.*[^_]_|__i(add|sub|mul|div|truediv|pow)__|__setitem__|\..*=|.*_like|new_.*|is_.*|register_.*"
    r"|detach|data_ptr|untyped_storage|storage_offset|stride|__repr__|__format__)"
)


def start(handles: Iterable[FlatParamHandle]) -> None:
    for handle in handles:
        for param in handle.params if handle.use_orig_params and not handle.summoned else ():
            if type(param) is nn.Parameter:
                param.__class__ = _Watched
                WATCHED.append(param)


def stop() -> None:
    """Let pieces be pieces again, as an optimizer needs."""
    while WATCHED:
        WATCHED.pop().__class__ = nn.Parameter


class _Watched(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = bindings.operation_name(func), kwargs or {}
        if not (bindings.describes(name) or _ON_THE_PIECE.fullmatch(name)):
            args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs))
        with _torch.without_torch_function():
            return func(*args, **kwargs)

    def _whole(self) -> torch.Tensor:
        handle = handle_of(self)
        shown = handle.bindings() if handle else None
        if handle is None or shown is None:
            return self
        index = handle.index_of(self)
        if not shown.rescue():
            raise bindings.not_here(handle.names[index])
        return shown.current()[index]  # type: ignore[return-value]
