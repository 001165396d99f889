"""The hooks around every optimizer's step. They refuse a wrong one, and give a right one plain pieces."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .._base import _torch
from .._features import clip
from .._params import stand_in
from .._params.place import Sharded
from .._params.weight import grad_of
from .._runtime import updates
from .._runtime.operations import operation
from .._storage.flat_param import FlatParamHandle, handle_of, params_of
from . import fit
from .watch import Watch

#: Each optimizer's steps that are under way. A subclass that calls `super().step()` has two.
_STEPS: "weakref.WeakKeyDictionary[Optimizer, list[Step]]" = weakref.WeakKeyDictionary()
#: The thread on which `step_in_backward` is stepping one unit, which is no step to these hooks.
BY_UNITS: set[int] = set()


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if threading.get_ident() in BY_UNITS:
        return
    params = params_of(optimizer)
    # Another model may step on a thread of its own, or between a sharded forward and its backward.
    if not any(map(handle_of, params)):
        fit.checked_once(optimizer, params)
        return
    _STEPS.setdefault(optimizer, []).append(Step(optimizer, params))
    # The program's own hooks run outside these two, and so see sharded tensors.
    _torch.innermost_step_hooks(optimizer, _begin, _resume)
    if type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer):
        vars(optimizer)["zero_grad"] = functools.partial(_zero_grad, weakref.ref(optimizer))


def _zero_grad(optimizer: Callable[[], Any], set_to_none: bool = True) -> None:
    """The same on pieces as on wholes, so it can skip two dispatches for each parameter."""
    with _torch.without_torch_function():
        Optimizer.zero_grad(optimizer(), set_to_none)


def _begin(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """As a pre-hook does, it may return new arguments for the step. `args[0]` is the optimizer."""
    if threading.get_ident() in BY_UNITS or not (steps := _STEPS.get(optimizer)):
        return None
    return after_gradients(functools.partial(steps[-1].begin, optimizer), args, kwargs, steps[-1].pause)


def _resume(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if threading.get_ident() not in BY_UNITS and (steps := _STEPS.get(optimizer)):
        steps[-1].resume()


def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if threading.get_ident() not in BY_UNITS and (steps := _STEPS.get(optimizer)):
        steps.pop().end()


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


def groups_of(optimizer: Optimizer) -> dict[int, int]:
    """The number of each parameter's group, by its id."""
    return {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}


def step_only(optimizer: Optimizer, params: list[torch.Tensor], group_of: dict[int, int]) -> None:
    """Step some of the parameters, unseen by hooks and schedulers."""
    groups = optimizer.param_groups
    everyone = [group["params"] for group in groups]
    step = inspect.unwrap(type(optimizer).step, stop=lambda each: not getattr(each, "hooked", False))
    try:
        BY_UNITS.add(threading.get_ident())
        for index, group in enumerate(groups):
            group["params"] = [param for param in params if group_of[id(param)] == index]
        step(optimizer)
    finally:
        for group, members in zip(groups, everyone, strict=True):
            group["params"] = members
        BY_UNITS.clear()


class Step:
    """One step of an optimizer that has sharded parameters."""

    @operation("optimizer.step()")
    def __init__(self, optimizer: Optimizer, params: list[torch.Tensor]) -> None:
        self._params, self._fit = params, fit.checked_once(optimizer, params)
        updates.check_usable(self._fit.handles, "optimizer.step()", warn=False)
        # A rank that skips a step, or takes another, leaves its shards behind the others'.
        rate = optimizer.param_groups[0].get("lr")
        self._action = f"stepped an optimizer{f' with lr={rate:g}' if isinstance(rate, float) else ''}"
        # torch's `get_state_dict` takes a step that moves nothing, on the ranks whose optimizer has no state.
        self._channels = () if isinstance(rate, float) and not rate else self._fit.channels
        self._began = self._suspended = False
        self._watch: Watch | None = None

    def begin(self, optimizer: Optimizer) -> None:
        """When the gradients are there."""
        with _torch.without_torch_function():
            for handle in self._fit.handles:
                _check_gradients(handle, self._params)
        self._began = True
        updates.begin_step(self._fit.handles, type(optimizer).__name__)
        if any(isinstance(param, Sharded) for param in self._params):  # or else a step around this has them
            self._suspended = True
            stand_in.suspend(self._params)
            if self._fit.watched:
                refusal = functools.partial(self._refusal, type(optimizer))
                self._watch = Watch(optimizer, self._fit.watched, refusal)

    def pause(self) -> None:
        """While the step runs its closure."""
        if self._began:
            updates.pause_step(self._fit.handles)
        self.resume()

    def end(self) -> None:
        # Counted for the parameters, as a rank may repeat a step with a new optimizer.
        updates.end(self._fit.handles, self._channels, self._action, self._fit.subject)

    def resume(self) -> None:
        watch, self._watch = self._watch, None
        try:
            if watch is not None:
                watch.end()
        finally:
            if self._suspended:
                self._suspended = False
                stand_in.resume()

    def _refusal(self, kind: type, finding: str, wrote: bool) -> Exception:
        stand_in.resume()
        if not wrote:
            updates.pause_step(self._fit.handles)
        return fit.refusal(kind, finding, wrote)


def _check_gradients(handle: FlatParamHandle, params: list[torch.Tensor]) -> None:
    if handle.summoned or handle.gradient.unreduced is not None:
        for param in params:
            if handle_of(param) is handle:
                clip.check_reduced(handle, param, "optimizer.step()")
    if not handle.use_orig_params and torch.Tensor in map(type, map(grad_of, handle.originals)):
        for hidden in handle.originals:
            hidden.grad = None
        raise RuntimeError(
            f"An autograd.Function gave a weight of {handle.label} a gradient, though its forward did not "
            "use it, so that was not averaged. Pass `weight[...]` to the Function, which gathers it."
        )
    if handle.holders:
        raise RuntimeError(
            f"optimizer.step() cannot run during the forward or backward of {handle.label}. Call it from the "
            "training loop, after backward() has returned."
        )
