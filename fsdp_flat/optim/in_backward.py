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
from .._params import stand_in
from .._runtime.operations import operation
from .._runtime.unit import handles_of, units_in
from .._storage.flat_param import FlatParamHandle, handle_of, params_of
from ..checkpoint import raw_state
from . import fit
from .steps import BY_UNITS, after_gradients, groups_of, step_only
from .trial import steps_one_by_one
from .watch import Watch
from .whole import WholeOptimizer

#: The values in `param_groups`, by the group's number and the key.
_GroupOptions = dict[tuple[int, str], Any]
_NO_ACCUMULATION = (
    "step_in_backward cannot accumulate gradients, because each backward updates the parameters. Call "
    "optimizer.step() after every backward, with no no_sync, or use the usual step."
)


class _Spent(torch.Tensor):
    """The `.grad` of an updated parameter until `optimizer.step()`. None would make clipping a no-op."""

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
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
        self._watched = fit.checked_once(optimizer, params).watched
        theirs = set(map(handle_of, params))
        self._handles = [handle for handle in handles_of(units_in(model)) if handle in theirs]
        if not self._handles:
            raise ValueError("step_in_backward needs a wrapped model, and an optimizer over its parameters.")
        if any(handle.gradient.after_reduce for handle in self._handles):
            raise ValueError("step_in_backward is already on for this model. It takes one optimizer.")
        if not (fit.is_torchs(optimizer) or steps_one_by_one(optimizer)):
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
            handle.gradient.after_reduce = functools.partial(self._follow, handle)
        self._end_batch()

    @operation("StepInBackward.remove()")
    def remove(self) -> None:
        """Go back to the usual step."""
        self._end_batch()
        self._hook.remove()
        for handle in self._handles:
            handle.gradient.after_reduce = None

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return None if BY_UNITS else after_gradients(self._finish, args, kwargs)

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
        if gradient.used:
            params = gradient.publish()
            for hook in gradient.hooks.take_due():
                with _torch.with_torch_function():
                    hook()
            handle.transport.finish_uploads()
            self._updated[handle] = self._step(params)
            gradient.free()

    def _step(self, params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Update those of the parameters that the optimizer has, and return them."""
        if first := not self._groups:
            self._groups, self._options = groups_of(self._optimizer), _options_of(self._optimizer)
            self._hook.remove()  # to come after the program's hooks, which may clip or set a rate
            self._hook = self._optimizer.register_step_pre_hook(self._before_step)
        mine = [param for param in params if id(param) in self._groups]
        try:
            stand_in.suspend(mine)
            watched = {param: self._watched[param] for param in mine if param in self._watched}
            watch = Watch(self._optimizer, watched, functools.partial(fit.refusal, type(self._optimizer)))
            with _torch.with_torch_function():
                step_only(self._optimizer, mine, self._groups)
            watch.end()
        finally:
            stand_in.resume()
        for key in _changed(self._options, self._optimizer) if first else ():
            del self._options[key]
        for param in mine:
            param.grad = None
            param.grad = _torch.alias_as(_Spent, param.new_empty(()).expand(param.shape))
        return mine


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


def step_in_backward(model: nn.Module, optimizer: Optimizer) -> StepInBackward:
    """Make each backward update a unit as soon as its gradient is reduced, and free that gradient.

    The training loop stays as it is, and so do its results: `optimizer.step()` updates what is left,
    such as a unit that was called twice. All ranks must call this. Accumulation, clipping by the
    global norm, gradient scaling and skipping a batch after its backward are refused.
    """
    return StepInBackward(model, optimizer)
