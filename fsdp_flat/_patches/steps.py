"""The checks before every optimizer step, which refuse a wrong one before it changes a weight."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._features import clip
from .._runtime import updates
from .._runtime.operations import operation
from .._runtime.watching import WATCH
from .._storage.flat_param import FlatParamHandle, handle_of, params_of
from . import elementwise, fit

#: For each optimizer whose step is under way, what to do when it has finished.
_ENDINGS: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[..., None]]" = (
    weakref.WeakKeyDictionary()
)


def check_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """As a pre-hook does, it may return new arguments for the step. `args[0]` is the optimizer."""
    if elementwise.RUNNING:
        return None
    params = params_of(optimizer)
    # Another model may step on a thread of its own, or between a sharded forward and its backward.
    if handles := list(dict.fromkeys(filter(None, map(handle_of, params)))):
        return _check_sharded_step(optimizer, params, handles, args, kwargs)
    fit.checked_once(optimizer, params, args[1:], kwargs)
    return None


def end_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not elementwise.RUNNING and (ending := _ENDINGS.pop(optimizer, None)):
        ending(optimizer)


@operation("optimizer.step()")
def _check_sharded_step(
    optimizer: torch.optim.Optimizer,
    params: list[torch.Tensor],
    handles: list[FlatParamHandle],
    args: Any,
    kwargs: Any,
) -> tuple[Any, Any] | None:
    if WATCH.handles:  # an optimizer takes its fast path for plain parameters only
        WATCH.stop(WATCH.handles)
    channels = fit.checked_once(optimizer, params, args[1:], kwargs).channels
    updates.check_usable(handles, "optimizer.step()", warn=False)
    # A rank that skips a step, or takes another, leaves its shards behind the others'.
    rate = optimizer.param_groups[0].get("lr")
    action = f"stepped an optimizer with lr={rate:g}" if isinstance(rate, float) else "stepped an optimizer"
    _ENDINGS[optimizer] = functools.partial(updates.end, handles, channels, action)

    began = False

    def pause() -> None:
        if began:
            updates.pause_step(handles)

    def begin() -> None:
        nonlocal began
        if any(h.summoned or h.holders or h.gradient.unreduced is not None for h in handles):
            _check_gradients(params)
        began = True
        updates.begin_step(handles, type(optimizer).__name__)

    return after_gradients(begin, args, kwargs, pause)


def after_gradients(
    action: Callable[[], None], args: Any, kwargs: Any, before_closure: Callable[[], None] = lambda: None
) -> tuple[Any, Any] | None:
    """What a step's pre-hook returns, to run `action` now or after the closure that makes the gradients."""
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    if not callable(closure):
        action()
        return None

    def both() -> Any:
        before_closure()
        loss = closure()
        action()
        return loss

    return ((args[0], both), kwargs) if len(args) == 2 else (args, {**kwargs, "closure": both})


def _check_gradients(params: list[torch.Tensor]) -> None:
    for param in params:
        if handle := handle_of(param):
            clip.check_reduced(handle, param, "optimizer.step()")
            if handle.holders:
                raise RuntimeError(
                    f"optimizer.step() cannot run during the forward or backward of {handle.label}. Call it "
                    "from the training loop, after backward() has returned."
                )
