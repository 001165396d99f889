"""An optimizer step for each unit inside backward, so that a whole gradient shard never exists."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..flat_param import FlatParamHandle, handle_of, params_of
from ..guards.elementwise import bare_step
from ..guards.fit import check_fit
from ..placeholder import describes, operation_name
from ..runtime import RUNTIME
from ..unit import handles_of, units_in
from .whole import WholeOptimizer

_NO_ACCUMULATION = (
    "step_in_backward cannot accumulate gradients, because each backward updates the parameters. Call "
    "optimizer.step() after every backward, with no no_sync, or use the usual step."
)


class _Spent(torch.Tensor):
    """The `.grad` of an updated parameter until `optimizer.step()`. None would make clipping a no-op."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describes(operation_name(func)):
            with _torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        raise RuntimeError(
            "step_in_backward has already applied and freed this gradient, so it cannot be read, unscaled, "
            "or clipped by the global norm (clip_grad_norm_). Use the usual step for those."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "Gradient that step_in_backward has used"


class StepInBackward:
    """What `step_in_backward` returns."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if isinstance(optimizer, WholeOptimizer):
            raise TypeError("step_in_backward needs an elementwise optimizer, not a WholeOptimizer.")
        params = params_of(optimizer)
        check_fit(optimizer, params, (), {})
        theirs = set(map(handle_of, params))
        self._handles = [handle for handle in handles_of(units_in(model)) if handle in theirs]
        if not self._handles:
            raise ValueError("step_in_backward needs a wrapped model, and an optimizer over its parameters.")
        if any(handle.gradient.follower for handle in self._handles):
            raise ValueError("step_in_backward is already on for this model. It takes one optimizer.")
        self._optimizer = optimizer
        self._update = bare_step(optimizer)  # hooks and schedulers must see one step for each batch
        self._updated: dict[FlatParamHandle, None] = {}
        self._groups: dict[int, int] = {}  # each parameter's group, found anew for each batch
        self._hook = optimizer.register_step_pre_hook(lambda *_: self._end_batch())
        for handle in self._handles:
            handle.gradient.follower = functools.partial(self._follow, handle)
        self._end_batch()

    def remove(self) -> None:
        """Go back to the usual step."""
        RUNTIME.settle()
        self._end_batch()
        self._hook.remove()
        for handle in self._handles:
            handle.gradient.follower = None

    def _end_batch(self) -> None:
        for handle in self._updated:
            for param in handle.params:
                if isinstance(param.grad, _Spent):
                    param.grad = None
        for handle in self._handles:
            handle.gradient.calls = 0
        self._updated.clear()
        self._groups.clear()

    def _follow(self, handle: FlatParamHandle, reduction: Iterator[None]) -> Iterator[None]:
        gradient = handle.gradient
        if handle in self._updated or not gradient.sync:
            raise RuntimeError(_NO_ACCUMULATION)
        if gradient.calls != 1:  # more gradients may come, so `optimizer.step()` does this one
            yield from reduction
            return
        attempt, action = gradient.attempt, f"updated {handle.label} in backward"
        next(reduction)
        # Which parameters any rank used. It also shows that no rank still computes from the shard.
        shards, *replicas = (group.channel for group in handle.topology.groups)
        posted = shards.post(action, bits=gradient.used)
        yield
        yield from reduction
        if attempt != gradient.attempt:
            return
        gradient.used = shards.collect(posted).bits
        for channel in replicas:
            gradient.used = channel.agree(action, bits=gradient.used).bits
        if params := gradient.publish():
            handle.transport.finish_uploads()
            self._step(params)
            self._updated[handle] = None
            gradient.free()

    def _step(self, params: list[nn.Parameter]) -> None:
        groups = self._optimizer.param_groups
        if not self._groups:
            self._groups = {id(p): index for index, group in enumerate(groups) for p in group["params"]}
        params = [param for param in params if id(param) in self._groups]
        everyone = [group["params"] for group in groups]
        try:
            for index, group in enumerate(groups):
                group["params"] = [param for param in params if self._groups[id(param)] == index]
            self._update(self._optimizer)
        finally:
            for group, members in zip(groups, everyone, strict=True):
                group["params"] = members
        for param in params:
            param.grad = None
            param.grad = _torch.alias_as(_Spent, param.new_empty(()).expand(param.shape))


def step_in_backward(model: nn.Module, optimizer: torch.optim.Optimizer) -> StepInBackward:
    """Make each backward update a unit as soon as its gradient is reduced, and free that gradient.

    The training loop stays as it is, and so do its results: `optimizer.step()` updates what is left,
    such as a unit that was called twice. All ranks must call this. Accumulation, clipping by the
    global norm and gradient scaling are refused.
    """
    return StepInBackward(model, optimizer)
