"""Tensors under watch, while code runs that may take them for whole weights.

A forward reaches weights through its modules' attributes, which are bound for it. What it reaches in any
other way is a piece: a parameter of an inner unit, or one that it keeps in a tuple or a closure. A watched
piece turns into the whole weight when a forward computes with it.

Watching costs time, so pieces are watched only in a model's first forwards, where a forward is seen to
look for them, and from then on if one was used.
"""

import functools
import re
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .._base import _torch
from .._params import bindings
from .._params.placeholder import access, asks_type, describes, operation_name
from .._storage.flat_param import FlatParamHandle, handle_of
from ..errors import ShardedError
from .runtime import RUNTIME
from .unit import Unit

_BOOKKEEPING = r"\.(grad|requires_grad)=|requires_grad_|new(_.*)?|is_.*|register_.*|__repr__|__format__"
#: What acts on the piece in a forward, and what does in a method that has not computed yet.
_IN_A_FORWARD = re.compile(_BOOKKEEPING)
_IN_A_METHOD = re.compile(
    rf"{_BOOKKEEPING}|.*[^_]_|__i(add|sub|mul|div|truediv|pow)__|__setitem__|\..*=|.*_like"
    r"|\.data|detach|data_ptr|untyped_storage|storage_offset|stride"
)
_OF_THE_SHAPE = frozenset([".shape", "size", "numel", "nelement", "__len__"])
#: The modules that handle pieces as such. `precision` casts a forward's arguments.
_MEANS_PIECES = re.compile(r"fsdp_flat\.(?!_runtime\.precision|testing)")


class Watch:
    def __init__(self) -> None:
        #: The handles whose `params` are watched now.
        self.handles: weakref.WeakSet[FlatParamHandle] = weakref.WeakSet()
        #: Those whose pieces a forward has used.
        self.met: weakref.WeakSet[FlatParamHandle] = weakref.WeakSet()
        #: Weights that were gathered outside their unit's call, with their version at that time.
        self.lent: dict[tuple[FlatParamHandle, bool, bool], tuple[list[Any], int]] = {}

    def enrol(self, units: Iterable[Unit]) -> None:
        for unit in units:
            for handle in unit.own:
                if shown := handle.bindings():
                    shown.lend = functools.partial(self._lend, weakref.ref(unit))

    def start(self, handles: Iterable[FlatParamHandle]) -> None:
        for handle in handles:
            if handle not in self.handles and not handle.summoned:
                self.handles.add(handle)
                for param in handle.params:
                    if not isinstance(param, _Watched):
                        param.__class__ = _watched(type(param))

    def stop(self, handles: Iterable[FlatParamHandle]) -> None:
        """Let pieces be pieces again."""
        for handle in list(handles):
            self.handles.remove(handle)
            for param in handle.params:
                if isinstance(param, _Watched):
                    param.__class__ = param._unwatched

    def end_forward(self) -> FlatParamHandle | None:
        """Returns a handle whose lent weights were written, if there is one."""
        # Pieces that were used stay watched until the optimizer's step, as backward may recompute.
        self.stop(() if bindings.RESCUERS else self.handles.difference(self.met))
        lent, self.lent = self.lent, {}
        return next(
            (key[0] for key, (weights, version) in lent.items() if weights[0]._version != version), None
        )

    def _lend(self, holder: "weakref.ref[Unit]", wanted: bindings.Bindings) -> list[Any] | None:
        """The weights of a unit that is not running, from a call of it that does nothing else."""
        handle, unit = wanted.owner, holder()
        if unit is None or not computing() or _torch.in_func_transform():
            return None
        key = handle, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if key in self.lent:
            return self.lent[key][0]
        frame = RUNTIME.enter(unit, ())
        weights = list(wanted.shown or ())
        RUNTIME.exit(frame)
        if not _torch.in_backward():
            self.lent[key] = weights, weights[0]._version
        return weights


WATCH = Watch()


def computing() -> bool:
    """Whether this thread runs a forward, or recomputes one."""
    if _torch.in_backward():
        return torch.is_grad_enabled() or RUNTIME.depth > 0
    return RUNTIME.forward_thread == threading.get_ident()


class _Watched:
    _unwatched: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _MEANS_PIECES.match(sys._getframe(1).f_globals.get("__name__", "")):
            name, forward = operation_name(func), computing()
            if forward and name in _OF_THE_SHAPE:
                args = (_shaped_whole(args[0]), *args[1:]) if args else args
            elif (
                (forward or bindings.RESCUERS)
                and not (describes(name) or _gives_its_type(name, args, kwargs))
                and not (_IN_A_FORWARD if forward else _IN_A_METHOD).fullmatch(name)
            ):
                args, kwargs = tree_map_only(_Watched, _whole, (args, kwargs))
                if name.startswith("."):
                    return access(name, *args)
        return cls._unwatched.__torch_function__(func, types, args, kwargs)


def _gives_its_type(name: str, args: Any, kwargs: Any) -> bool:
    """As in `x.to(next(self.parameters()))`, which any piece serves."""
    if name in ("to", "type_as"):
        return not isinstance(args[0], _Watched)
    return name == "result_type" or asks_type(name, args, kwargs)


@functools.cache
def _watched(kind: type) -> type:
    return type(kind.__name__, (_Watched, kind), {"_unwatched": kind})


def _meet(piece: torch.Tensor) -> FlatParamHandle | None:
    """None for a copy of a piece, and for one that a summon has made whole."""
    handle = handle_of(piece)
    if handle is None or handle.summoned:
        return None
    if handle.use_orig_params and computing():
        WATCH.met.add(handle)
    return handle


def _shaped_whole(piece: torch.Tensor) -> torch.Tensor:
    handle = _meet(piece)
    if handle is None or not handle.use_orig_params:
        return piece
    return torch.empty(handle.layout.shapes[handle.index_of(piece)], device="meta")


def _whole(piece: torch.Tensor) -> torch.Tensor:
    handle = _meet(piece)
    shown = handle and handle.bindings()
    if not (handle and shown):
        return piece
    if handle.use_orig_params:
        return shown.whole(handle.index_of(piece))
    if not (computing() or torch.is_grad_enabled()):  # a method that updates the shards, as an average does
        return piece
    raise ShardedError(
        f"A forward or method used the flat parameter of {handle.label}, which is sharded, so it would cover "
        "this rank's shard only. Read the modules' attributes, or wrap with use_orig_params=True."
    )


def reach_into(handles: list[FlatParamHandle], found: object) -> None:
    """A forward that takes a parameter or a module from a wrapper must not compute with pieces."""
    if isinstance(found, nn.Parameter | nn.Module) and RUNTIME.depth:
        WATCH.start(handles)
