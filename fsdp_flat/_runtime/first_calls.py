"""Checks that are too slow for every step, and so cover a model's first calls of each kind.

Checksums find the writes that autograd's version counters miss, through NumPy or `.data`. The same calls
run under `watching`, and are searched for `kept_views`.
"""

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .._base.checksum import checksum
from .._storage.flat_param import FlatParamHandle
from .kept_views import KEPT_VIEWS
from .unit import Unit
from .watching import WATCH

#: How many calls of each kind are checked. The very first may only set things up.
CHECKED_CALLS = 2


class FirstCalls:
    def __init__(self) -> None:
        #: Whether the running forward is checked.
        self.active = False
        #: The `_shard_sums` of the handles that ran, until a backward begins.
        self.awaited: weakref.WeakKeyDictionary[FlatParamHandle, list[int]] = weakref.WeakKeyDictionary()
        self._counts: weakref.WeakKeyDictionary[Unit, dict[Hashable, int]] = weakref.WeakKeyDictionary()
        self._ran: dict[FlatParamHandle, None] = {}
        self._kind: Hashable = None

    def begin(self, unit: Unit, function: Callable[..., Any]) -> None:
        """An outermost call has gathered its unit, and is about to run."""
        if unit not in self._counts:
            self._counts[unit] = collections.Counter()
        counts = self._counts[unit]
        name = None if isinstance(function, nn.Module) else getattr(function, "__name__", "")
        summoned = bool(unit.family) and unit.family[0].summoned
        self._kind = kind = name, summoned, unit.module.training, torch.is_grad_enabled()
        self.active = counts[kind] < CHECKED_CALLS
        if self.awaited:
            for handle in unit.family:
                self.awaited.pop(handle, None)
        if self.active:
            counts[kind] += 1
            WATCH.start(unit.family)
            for handle in unit.family:
                _refuse_torchs_step_in_backward(handle)
                if shown := handle.bindings():
                    shown.find_annotations()
        elif WATCH.met:
            WATCH.start(WATCH.met)

    def before_call(self, handles: list[FlatParamHandle]) -> list[int]:
        for handle in handles:
            self._ran[handle] = None
            KEPT_VIEWS.note_copy(handle)
        return list(map(_checksum, handles))

    def after_call(self, handles: list[FlatParamHandle], before: list[int]) -> None:
        """Have a write count as one that autograd saw, which the end of the call refuses and undoes."""
        for handle, old in zip(handles, before, strict=True):
            if _checksum(handle) != old:
                torch.autograd.graph.increment_version(handle.views()[0])

    def end(self, unit: Unit, failed: bool) -> None:
        ran, self._ran, self.active = self._ran, {}, False
        # Views that each forward hands to the next must be found again, and what was refused be refused.
        if KEPT_VIEWS.end_forward(unit.module) or failed:
            self._counts[unit][self._kind] = 0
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


FIRST_CALLS = FirstCalls()


def _refuse_torchs_step_in_backward(handle: FlatParamHandle) -> None:
    if any("_in_backward_optimizers" in vars(param) for param in (*handle.params, *handle.originals)):
        raise RuntimeError(
            f"_apply_optimizer_in_backward would step {handle.label} before its gradients are averaged. Use "
            "fsdp_flat.optim.step_in_backward(model, optimizer) instead."
        )


def _checksum(handle: FlatParamHandle) -> int:
    assert handle.gather is not None
    with _torch.without_dispatch_modes():  # a selective checkpoint would expect these operations again
        whole: Any = handle.gather.buffer.flat(handle.gather.dtype, handle.layout.numel)
        return checksum([whole])


def _shard_sums(handle: FlatParamHandle) -> list[int]:
    with _torch.without_dispatch_modes():  # a compiler runs backwards on fake tensors
        return [checksum([param]) for param in handle.params]
