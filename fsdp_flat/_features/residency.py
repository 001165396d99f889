"""Where a model rests between phases of training: whole on the device, or sharded on the host.

Training needs the shards in their usual place. So a forward that records gradients first undoes both
`unshard` and `offload`, and an optimizer's step undoes `offload`.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._base import _torch
from .._runtime.operations import operation
from .._runtime.runtime import RUNTIME
from .._runtime.unit import UnitModule, wrappers_in
from .._storage.flat_param import FlatParamHandle, State, handle_of, params_of
from .._storage.unreduced import attach_grad
from .summon import check_at_rest, summon

_CPU = torch.device("cpu")
#: The optimizers that may have state on the host that belongs on the device.
_OFFLOADED: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


class ResidencyMethods(UnitModule):
    #: Holds the unit's summon open, from `unshard` to `reshard`.
    _unsharded: contextlib.ExitStack | None = None

    @operation("unshard()")
    def unshard(self) -> None:
        """Keep whole, full-precision parameters in this and all inner units. All ranks must call it.

        Until `reshard`, a forward without gradients needs no other rank, so each may run as many as it
        likes. Edits are kept, as in `summon_full_params`.
        """
        self._check_not_summoned("unshard()")
        for wrapper in _wrappers(self):
            wrapper._unshard_unit()

    @operation("reshard()")
    def reshard(self) -> None:
        """Free all whole parameters: those of `unshard`, and those that a forward left for its backward.

        All ranks must call it.
        """
        check_at_rest(self._unit.family, "reshard()")
        with contextlib.ExitStack() as summons:  # all end, even if one fails
            for wrapper in _wrappers(self):
                if wrapper._unsharded is not None:
                    summons.push(wrapper._unsharded)
                    wrapper._unsharded = None
        for handle in self._unit.family:
            handle.reshard()

    @operation("offload()")
    def offload(
        self, optimizer: torch.optim.Optimizer | None = None, *, params: bool = True, grads: bool = True
    ) -> None:
        """Reshard, and move shards, gradients and optimizer state to the host. All ranks must call it.

        Idle buffers are freed too. A forward without gradients, `unshard` and `state_dict` read the shards
        where they are.

        Args:
            optimizer: The optimizer whose state should move, if any.
            params: Move the shards.
            grads: Move the gradients.
        """
        handles = self._prepare_move("offload()", optimizer)
        if grads and any(h.gradient.is_unreduced(param) for h in handles for param in h.params):
            raise RuntimeError(
                "offload() found gradients that no_sync has held back. Run a backward outside no_sync "
                "first, or pass grads=False."
            )
        _reload_before_steps()
        for handle in handles:
            handle.offloaded = True
            if params:
                _move_shard(handle, to_host=True)
            if grads:
                _move_grads(handle, _CPU)
            handle.transport.pool.clear()
        if optimizer is not None:
            _OFFLOADED.add(optimizer)
            _move_state(optimizer, to_host=True)

    @operation("reload()")
    def reload(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Reshard, and bring back shards, gradients and `optimizer`'s state. All ranks must call it."""
        for handle in self._prepare_move("reload()", optimizer):
            _reload(handle)
        if optimizer is not None:
            _reload_state(optimizer)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in any module. It also reaches the flat parameters, which `unshard` takes out of sight."""
        super().zero_grad(set_to_none)
        hidden = [
            h.params[0] for h in self._unit.family if not h.use_orig_params and h.state is State.UNSHARDED
        ]
        torch.nn.ParameterList(hidden).zero_grad(set_to_none)

    def _prepare_to_train(self) -> None:
        """Before a forward: if it is the outermost and a backward may follow, return to the usual state."""
        if RUNTIME.depth or not torch.is_grad_enabled() or _torch.in_backward():
            return
        family = self._unit.family
        unusual = any(handle.offloaded or handle.state is State.UNSHARDED for handle in family)
        if unusual and any(True in handle.trainable() for handle in family):
            if any(handle.state is State.UNSHARDED for handle in family):
                self.reshard()
            for handle in family:
                if not handle.summoned:
                    _reload(handle)

    def _unshard_unit(self) -> None:
        if self._unsharded is None:
            handles = [handle for handle in self._unit.handles if not handle.summoned]
            stack = contextlib.ExitStack()
            stack.enter_context(summon([self._unit], call="unshard()"))
            for handle in handles:
                handle.state = State.UNSHARDED
            self._unsharded = stack

    def _prepare_move(self, call: str, optimizer: object) -> list[FlatParamHandle]:
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, not {optimizer!r}.")
        check_at_rest(self._unit.family, call)
        self._check_not_summoned(call)
        self.reshard()
        if any(handle.summoned for handle in self._unit.family):
            raise RuntimeError(f"{call} found a weight tied to a unit that is unsharded. Reshard that first.")
        return self._unit.family

    def _check_not_summoned(self, call: str) -> None:
        if any(handle.summoned and handle.state is not State.UNSHARDED for handle in self._unit.family):
            raise RuntimeError(f"{call} cannot run inside summon_full_params. Call it before or after.")


@contextlib.contextmanager
def resharded(module: torch.nn.Module) -> Iterator[None]:
    """Suspend `unshard`, so that a summon inside gets whole tensors of its own, with its own options."""
    unsharded = [wrapper for wrapper in _wrappers(module) if wrapper._unsharded is not None]
    for wrapper in unsharded:
        wrapper.reshard()
    yield
    for wrapper in unsharded:
        wrapper._unshard_unit()


def _wrappers(module: torch.nn.Module) -> list[ResidencyMethods]:
    return [wrapper for wrapper in wrappers_in(module) if isinstance(wrapper, ResidencyMethods)]


@operation("a move of the shards")
def _move_shard(handle: FlatParamHandle, to_host: bool) -> None:
    if handle.shard.offloaded != to_host:
        handle.move(to_host)


def _move_grads(handle: FlatParamHandle, device: torch.device) -> None:
    handle.gradient.free()
    with _torch.inference_mode(False), _torch.without_torch_function():
        for param in handle.params:
            if param.grad is not None and param.grad.device != device:
                attach_grad(param, param.grad.to(device))


def _move_state(optimizer: torch.optim.Optimizer, to_host: bool) -> None:
    with _torch.inference_mode(False):
        for group in optimizer.param_groups:
            # torch keeps the step count on the host, unless a kernel reads it.
            stays = None if to_host or group.get("fused") or group.get("capturable") else "step"
            for param in group["params"]:
                state = optimizer.state.get(param, {})
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and key != stays:
                        state[key] = value.to(_CPU if to_host else param.device)


def _reload(handle: FlatParamHandle) -> None:
    if handle.offloaded:
        _move_shard(handle, to_host=handle.options.cpu_offload.offload_params)
        _move_grads(handle, handle.shard.local.device)
        handle.offloaded = False


def _reload_state(optimizer: torch.optim.Optimizer) -> None:
    _move_state(optimizer, to_host=False)
    _OFFLOADED.discard(optimizer)


@functools.cache
def _reload_before_steps() -> None:
    def reload(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for handle in dict.fromkeys(filter(None, map(handle_of, params_of(optimizer)))):
            _reload(handle)
        if optimizer in _OFFLOADED:
            _reload_state(optimizer)

    register_optimizer_step_pre_hook(reload)
