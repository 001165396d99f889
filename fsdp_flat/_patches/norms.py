"""`torch.nn.utils.get_total_norm`, over all ranks if it is given sharded gradients."""

from collections.abc import Hashable
from typing import Any

import torch

from .._base import _torch
from .._features import clip
from .._storage.flat_param import optimizer_params
from .elementwise import RUNNING, Stepping


def norm_over_ranks(
    local_norm: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if Stepping.ON_PIECES in RUNNING:  # in earnest it will cover all ranks, and so not depend on the pieces
        return torch.ones(())
    owners = {_place(param.grad): param for param in optimizer_params() if param.grad is not None}
    places = [_place(grad) for grad in tensors] if owners else []
    if owners.keys().isdisjoint(places):
        return local_norm(tensors, norm_type, error_if_nonfinite, foreach)
    params = [
        owners[at] if at in owners else _holding(grad) for at, grad in zip(places, tensors, strict=True)
    ]
    norm = clip.total_norm(params, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"clip_grad_norm_ found a non-finite norm over all ranks, {norm}, and cannot clip it."
        )
    return norm


def _place(grad: torch.Tensor) -> Hashable:
    """Equal for a gradient and its `.data`, `detach()` or `flatten()`, even if it is empty."""
    if type(grad) is not torch.Tensor or grad.layout is not torch.strided or grad.is_nested:
        return id(grad)
    return _torch.storage_id(grad), grad.storage_offset(), grad.numel()


def _holding(grad: torch.Tensor) -> torch.Tensor:
    """Stands for the unsharded parameter that has this gradient."""
    param = grad.detach()
    param.grad = grad
    return param
