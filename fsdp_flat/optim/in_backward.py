"""An optimizer step for each unit inside backward, so that a whole gradient shard never exists."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .._base import _torch
from .._params.placeholder import describes, operation_name
from .._patches.elementwise import RUNNING, Stepping, bare_step, is_torchs, running, steps_alike
from .._patches.fit import check_fit
from .._patches.steps import after_gradients
from .._runtime.operations import operation
from .._runtime.unit import handles_of, units_in
from .._storage.flat_param import FlatParamHandle, handle_of, params_of
from ..checkpoint import raw_state
from .whole import WholeOptimizer

#: The values in `param_groups`, by the group's number and the key.
_GroupOptions = dict[tuple[int, str], Any]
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

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        if isinstance(optimizer, WholeOptimizer):
            raise TypeError("step_in_backward needs an elementwise optimizer, not a WholeOptimizer.")
        params = params_of(optimizer)
        raw_state.prepare(optimizer)
        check_fit(optimizer, params, (), {})
        theirs = set(map(handle_of, params))
        self._handles = [handle for handle in handles_of(units_in(model)) if handle in theirs]
        if not self._handles:
            raise ValueError("step_in_backward needs a wrapped model, and an optimizer over its parameters.")
        if any(handle.gradient.follower for handle in self._handles):
            raise ValueError("step_in_backward is already on for this model. It takes one optimizer.")
        if not (is_torchs(optimizer) or steps_alike(optimizer, lambda: _step_one_by_one(optimizer))):
            raise ValueError(
                f"step_in_backward needs an optimizer that can update one unit at a time, but in a trial "
                f"{type(optimizer).__name__} then gave other results. It may count its steps outside the "
                "parameters' state, or take a total over them. Use the usual step."
            )
        self._optimizer = optimizer
        #: The parameters of each handle that this batch has updated.
        self._updated: dict[FlatParamHandle, list[torch.Tensor]] = {}
        # As they were at the batch's first update, less the options that the optimizer itself writes:
        self._groups: dict[int, int] = {}
        self._options: _GroupOptions = {}
        self._hook = optimizer.register_step_pre_hook(self._before_step)
        for handle in self._handles:
            handle.gradient.follower = functools.partial(self._follow, handle)
        self._end_batch()

    @operation("StepInBackward.remove()")
    def remove(self) -> None:
        """Go back to the usual step."""
        self._end_batch()
        self._hook.remove()
        for handle in self._handles:
            handle.gradient.follower = None

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return None if RUNNING else after_gradients(self._finish, args, kwargs)

    def _finish(self) -> None:
        """End the batch, and refuse what the program has done too late for it."""
        self._refuse_if_dropped()
        changed = _changed(self._options, self._optimizer)
        self._end_batch()
        if changed:
            raise RuntimeError(
                f"step_in_backward had begun to update the parameters when `{changed[0][1]}` in "
                "param_groups changed. Set it before backward(), or use the usual step."
            )

    def _refuse_if_dropped(self) -> None:
        if not all(isinstance(param.grad, _Spent) for each in self._updated.values() for param in each):
            self._end_batch()
            raise RuntimeError(
                "step_in_backward had already applied gradients that were then dropped or replaced, as by "
                "zero_grad() before optimizer.step(). It cannot skip a batch, nor one whose backward failed. "
                "Go on from the updated weights, or load a checkpoint."
            )

    def _end_batch(self) -> None:
        for param in itertools.chain(*self._updated.values()):
            if isinstance(param.grad, _Spent):
                param.grad = None
        for handle in self._handles:
            handle.gradient.calls = 0
        self._updated, self._groups, self._options = {}, {}, {}

    def _follow(self, handle: FlatParamHandle, reduction: Iterator[None]) -> Iterator[None]:
        gradient = handle.gradient
        if handle in self._updated or not gradient.sync:
            self._refuse_if_dropped()
            raise RuntimeError(_NO_ACCUMULATION)
        if gradient.calls != 1:  # more gradients may come, so `optimizer.step()` does this one
            yield from reduction
            return
        action = f"updated {handle.label} in backward"
        next(reduction)
        # Which parameters any rank used. It also shows that no rank still computes from the shard.
        shards, *replicas = (group.channel for group in handle.topology.groups)
        posted = shards.post(action, bits=gradient.used)
        yield
        yield from reduction
        gradient.used = shards.collect(posted).bits
        for channel in replicas:
            gradient.used = channel.agree(action, bits=gradient.used).bits
        if params := gradient.publish():
            for hook in gradient.hooks.take_due():
                hook()
            handle.transport.finish_uploads()
            self._updated[handle] = self._step(params)
            gradient.free()

    def _step(self, params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Update those of the parameters that the optimizer has, and return them."""
        if first := not self._groups:
            self._groups, self._options = _groups_of(self._optimizer), _options_of(self._optimizer)
            self._hook.remove()  # to come after the program's hooks, which may clip or set a rate
            self._hook = self._optimizer.register_step_pre_hook(self._before_step)
        mine = [param for param in params if id(param) in self._groups]
        with running(Stepping.BY_UNITS):
            _step_only(self._optimizer, mine, self._groups)
        for key in _changed(self._options, self._optimizer) if first else ():
            del self._options[key]
        for param in mine:
            param.grad = None
            param.grad = _torch.alias_as(_Spent, param.new_empty(()).expand(param.shape))
        return mine


def _groups_of(optimizer: Optimizer) -> dict[int, int]:
    """The number of each parameter's group, by its id."""
    return {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}


def _options_of(optimizer: Optimizer) -> _GroupOptions:
    options = {
        (index, key): value
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }
    return tree_map_only(torch.Tensor, lambda each: each.item() if each.numel() == 1 else id(each), options)


def _changed(old: _GroupOptions, optimizer: Optimizer) -> list[tuple[int, str]]:
    new = _options_of(optimizer)
    return [key for key in old if old[key] is not new.get(key) and old[key] != new.get(key)]


def _step_only(optimizer: Optimizer, params: list[torch.Tensor], group_of: dict[int, int]) -> None:
    groups = optimizer.param_groups
    everyone = [group["params"] for group in groups]
    try:
        for index, group in enumerate(groups):
            group["params"] = [param for param in params if group_of[id(param)] == index]
        bare_step(optimizer)(optimizer)
    finally:
        for group, members in zip(groups, everyone, strict=True):
            group["params"] = members


def _step_one_by_one(optimizer: Optimizer) -> None:
    """A batch as the optimizer sees it, if each parameter is a unit."""
    group_of = _groups_of(optimizer)
    for param in params_of(optimizer):
        _step_only(optimizer, [param], group_of)
        param.grad = None
    bare_step(optimizer)(optimizer)


def step_in_backward(model: nn.Module, optimizer: Optimizer) -> StepInBackward:
    """Make each backward update a unit as soon as its gradient is reduced, and free that gradient.

    The training loop stays as it is, and so do its results: `optimizer.step()` updates what is left,
    such as a unit that was called twice. All ranks must call this. Accumulation, clipping by the
    global norm, gradient scaling and skipping a batch after its backward are refused.
    """
    return StepInBackward(model, optimizer)
