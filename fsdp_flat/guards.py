"""Two hooks into torch, for calls that would otherwise take a shard for the whole model.

They are installed when the first model is wrapped, and change nothing for other models.
"""

import functools
import weakref
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import clip
from .bindings import Placeholder
from .flat_param import FlatParamHandle, handle_of, optimizer_params
from .runtime import RUNTIME

_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS)
_SEEN: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_check_step)
    local_norm = clip_grad._get_total_norm

    # `clip_grad_norm_` looks this name up in each call, so it works however that was imported.
    @functools.wraps(local_norm)
    def norm_over_ranks(
        tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        owners = {id(param.grad): param for param in optimizer_params() if param.grad is not None}
        if not isinstance(tensors, list) or not any(id(grad) in owners for grad in tensors):
            return local_norm(tensors, norm_type, error_if_nonfinite, *args, **kwargs)
        norm = clip.total_norm(
            [owners[id(g)] if id(g) in owners else _holding(g) for g in tensors], float(norm_type)
        )
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"clip_grad_norm_ found a non-finite norm over all ranks, {norm}, and cannot clip it."
            )
        return norm

    clip_grad._get_total_norm = norm_over_ranks


def _holding(grad: torch.Tensor) -> torch.Tensor:
    """Stands for the unsharded parameter that has this gradient."""
    param = grad.detach()
    param.grad = grad
    return param


def _check_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    RUNTIME.settle()
    first = optimizer not in _SEEN
    for group in optimizer.param_groups:
        for param in group["params"]:
            if isinstance(param, Placeholder):
                raise RuntimeError(
                    "The optimizer was built before the model was wrapped, so it holds parameters that are "
                    "no longer trained. Build it after wrapping, or wrap with use_orig_params=True."
                )
            handle = handle_of(param)
            if handle is None:
                continue
            clip.check_reduced(handle, param, "optimizer.step()")
            if handle.holders:
                raise RuntimeError(
                    f"optimizer.step() cannot run during the forward or backward of {handle.label}."
                )
            if first:
                _check_fit(optimizer, handle, param)
    _SEEN.add(optimizer)


def _check_fit(optimizer: torch.optim.Optimizer, handle: FlatParamHandle, param: torch.Tensor) -> None:
    if isinstance(optimizer, _NEED_WHOLE_TENSORS):
        # LBFGS also steers by the loss, which differs between replicas.
        groups = (
            handle.topology.groups if isinstance(optimizer, torch.optim.LBFGS) else [handle.transport.group]
        )
        if not handle.use_orig_params or any(group.size > 1 for group in groups):
            raise RuntimeError(
                f"{type(optimizer).__name__} needs whole tensors, but this rank holds only a shard of "
                f"{handle.label}. Use an elementwise optimizer such as AdamW, or see `fsdp_flat.optim`."
            )
    for key, value in optimizer.state.get(param, {}).items():
        if handle.use_orig_params and isinstance(value, torch.Tensor) and value.dim():
            index = handle.index_of(param)
            if value.shape == handle.layout.shapes[index] != param.shape:
                raise RuntimeError(
                    f"The optimizer's `{key}` for `{handle.names[index]}` dates from before wrapping, and is "
                    "not sharded. Build the optimizer after wrapping, and load its state with "
                    "optim_state_dict_to_load."
                )
