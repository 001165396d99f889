"""What the three trainers share: wrapping once, and checkpoints in the plain model's formats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._runtime.unit import handles_of, units_in, wrappers_in
from .._storage.flat_param import params_of
from ..api import OptimStateKeyType
from ..checkpoint.names import Names
from ..fully_sharded_data_parallel import FullyShardedDataParallel
from ..sharded_grad_scaler import ShardedGradScaler
from .plain_view import PlainView

_WRAPPER = "_fsdp_flat_wrapper"
_rekey = FullyShardedDataParallel.rekey_optim_state_dict


def shard_once(
    model: nn.Module, device: torch.device, options: Mapping[str, Any]
) -> FullyShardedDataParallel:
    """The wrapper of `model`, made on the first call. Trainers hand back the module, not its wrapper."""
    wrapper = model if isinstance(model, FullyShardedDataParallel) else vars(model).get(_WRAPPER)
    # A trainer builds its optimizer before it wraps, and saves the state by each parameter's position.
    if not options.get("use_orig_params", True) or not all(
        handle.use_orig_params for handle in handles_of(units_in(wrapper or model))
    ):
        raise ValueError("A trainer needs the model's own parameters. Wrap with use_orig_params=True.")
    if wrapper is None:
        policy = None if wrappers_in(model) else "auto"
        defaults: dict[str, Any] = {"auto_wrap_policy": policy, "use_orig_params": True, "device_id": device}
        wrapper = FullyShardedDataParallel(model, **defaults | dict(options))
    vars(wrapper.module)[_WRAPPER] = wrapper
    return wrapper


def sharded_scaler(scaler: torch.amp.GradScaler | None, device: torch.device) -> ShardedGradScaler | None:
    """A scaler with the same settings, whose ranks skip a step together."""
    if scaler is None:
        return None
    sharded = ShardedGradScaler(device.type, enabled=scaler.is_enabled())
    sharded.load_state_dict(scaler.state_dict())
    return sharded


def whole_model_state(model: nn.Module, keep: bool) -> dict[str, Any]:
    """The plain model's state dict on the ranks that `keep` it, else {}. All ranks must call it."""
    with PlainView(model, "a checkpoint") as view:
        view.gather(keep)
        return view.module.state_dict() if keep else {}


def whole_optimizer_state(
    model: nn.Module, optimizer: torch.optim.Optimizer, rank0_only: bool = True
) -> dict[str, Any]:
    """What `optimizer.state_dict()` is for the plain model. All ranks must call it."""
    state = FullyShardedDataParallel.full_optim_state_dict(model, optimizer, rank0_only=rank0_only)
    names = Names(model)
    if not all(map(names.of, params_of(optimizer))):
        raise ValueError("The optimizer holds a parameter of no prepared model, so its state has no name.")
    return state and _rekey(state, OptimStateKeyType.PARAM_ID, model, optim=optimizer)


def load_optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load what `whole_optimizer_state`, or the plain optimizer, gave. All ranks must call it."""
    named = _rekey(state, OptimStateKeyType.PARAM_NAME, model, optim=optimizer)
    optimizer.load_state_dict(
        FullyShardedDataParallel.shard_full_optim_state_dict(named, model, optim=optimizer)
    )
