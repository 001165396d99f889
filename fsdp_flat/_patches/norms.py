"""torch's clipping, for pieces. `get_total_norm`, which `clip_grad_norm_` calls, covers all ranks."""

from collections.abc import Hashable
from typing import Any

import torch

from .._base import _torch
from .._features import clip
from .._params import stand_in
from .._params.attributes import HELD_BACK, LAST_EMPTY
from .._params.place import Context, Place, Role, Sharded, local_of
from .patch import intercept


def install() -> None:
    intercept("norms", torch.nn.utils.get_total_norm, _over_all_ranks)
    intercept("norms", torch.nn.utils.clip_grad_value_, _unless_all_empty)


def _unless_all_empty(clip_values: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
    """torch's raises if there is no gradient, as on a rank whose pieces are all empty."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not any(isinstance(each, Sharded) for each in parameters) or any(
        each.grad is not None for each in parameters
    ):
        clip_values(parameters, *args, **kwargs)


def _over_all_ranks(
    local_norm: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    with _torch.without_torch_function():
        pieces = _pieces(tensors)
    if not any(place for place, _ in pieces):
        return local_norm(tensors, norm_type, error_if_nonfinite, foreach)
    norm = clip.total_norm(pieces, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"clip_grad_norm_ found a non-finite norm over all ranks, {norm}, and cannot clip it."
        )
    return norm


def _pieces(tensors: list[Any]) -> list[tuple[Place | None, torch.Tensor | None]]:
    """Each tensor, with the place of the parameter that it is cut like, if any."""
    empty = vars(LAST_EMPTY).pop("place", None)
    # In an optimizer's step, the parameters and their gradients are plain.
    in_step = {
        _key(each): param._origin.place
        for param in stand_in.suspended()
        for each in (param, param.grad)
        if each is not None and "_origin" in vars(param)
    }
    pieces: list[tuple[Place | None, torch.Tensor | None]] = []
    for each in tensors:
        if not isinstance(each, Sharded):
            held_back = (
                HELD_BACK.get(each.untyped_storage()) if HELD_BACK and _torch.has_storage(each) else None
            )
            pieces.append((held_back or (in_step.get(_key(each)) if in_step else None), each))
        elif each._origin.role is Role.VIEW or each._origin.place.context() is Context.FORWARD:
            with _torch.with_torch_function():
                pieces.append((None, torch.stack([each])))  # type: ignore[list-item]
        else:
            pieces.append((each._origin.place, local_of(each)))
    return pieces if pieces or empty is None or empty.find_access() is None else [(empty, None)]


def _key(tensor: torch.Tensor) -> Hashable:
    """Equal for a tensor and its `.data`, `detach()` or `flatten()`."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return id(tensor)
    return _torch.storage_id(tensor), tensor.storage_offset(), tensor.numel()
