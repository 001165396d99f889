"""The norm of a sharded model's gradients over all ranks, and clipping by it."""

import collections
import functools
import math
from collections.abc import Iterable

import torch

from . import _torch
from .comm import Group
from .flat_param import FlatParamHandle, handle_of
from .runtime import RUNTIME
from .tensor_parallel import split_groups


def check_reduced(handle: FlatParamHandle, param: torch.Tensor, call: str) -> None:
    """Refuse to act on a gradient that is not this rank's part of the average."""
    if handle.summoned:
        raise RuntimeError(
            f"{call} cannot run inside summon_full_params, or between unshard() and reshard(). Call it "
            "before or after."
        )
    if handle.gradient.unreduced is not None and handle.gradient.is_unreduced(param):
        raise RuntimeError(
            f"{call} found gradients of {handle.label} that no_sync has held back, so they are not averaged "
            "over the ranks. Run the last backward before a step outside no_sync."
        )


@torch.no_grad()
def total_norm(params: Iterable[torch.Tensor], norm_type: float) -> torch.Tensor:
    """The norm that the plain model's gradients would have. All ranks must call it.

    A parameter that is not sharded is taken to have the same gradient on all ranks.
    """
    RUNTIME.settle()
    params = list(params)
    by_group: dict[tuple[Group, ...], list[tuple[FlatParamHandle | None, torch.Tensor]]] = (
        collections.defaultdict(list)
    )
    for param in params:
        handle = handle_of(param)
        if handle is not None:
            check_reduced(handle, param, "clip_grad_norm_")
        by_group[(handle.transport.group, *split_groups(handle)) if handle else ()].append((handle, param))
    dtypes = [param.grad.dtype.to_real() for param in params if param.grad is not None]
    dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float32
    device = next(
        (p.grad.device for p in params if p.grad is not None), params[0].device if params else "cpu"
    )
    # torch takes the norm of each parameter's norm, so for order 0 it counts parameters.
    norms = [_norms(groups, members, norm_type).to(device) for groups, members in by_group.items()]
    if not sum(map(len, norms)):
        return torch.zeros((), dtype=dtype, device=device)
    return torch.linalg.vector_norm(torch.cat(norms), norm_type).to(dtype)


def _norms(
    groups: tuple[Group, ...], members: list[tuple[FlatParamHandle | None, torch.Tensor]], order: float
) -> torch.Tensor:
    """Norms over all ranks of the groups, from which the total norm follows."""
    first = members[0][0]
    device = first.topology.device if first else members[0][1].device
    grads: list[torch.Tensor | None] = []
    for handle, param in members:
        if handle is None or handle.use_orig_params or order > 0:
            grads.append(param.grad)
        else:  # the zeros of the padding would count
            grads += (
                [None] * len(handle.originals) if param.grad is None else handle.cut.own.views(param.grad)
            )
    filled = {index: grad for index, grad in enumerate(grads) if grad is not None and grad.numel()}
    wide = any(param.dtype.to_real() == torch.float64 for _, param in members)
    # A missing piece counts as the value that changes nothing.
    norms = torch.full(
        (len(grads),), math.inf if order < 0 else 0.0, dtype=torch.float64 if wide else torch.float32
    )
    norms = norms.to(device, non_blocking=True)
    by_kind: dict[tuple[torch.dtype, torch.device], dict[int, torch.Tensor]] = collections.defaultdict(dict)
    for index, grad in filled.items():
        by_kind[grad.dtype, grad.device][index] = grad
    for (dtype, _), some in by_kind.items():
        found = torch._foreach_norm(
            list(some.values()), order, dtype=torch.promote_types(dtype, torch.float32)
        )
        norms[torch.tensor(list(some)).to(device, non_blocking=True)] = torch.stack(found).to(norms)
    if order:
        norms = torch.linalg.vector_norm(norms, order).view(1) if filled or order < 0 else norms[:1]
    action = f"took the {order:g}-norm of {len(grads)} gradients (clip_grad_norm_)"
    for group in groups:
        if group.size > 1:
            everyone = norms.new_empty(group.size * len(norms))
            group.run(action, _torch.all_gather, everyone, norms)
            norms = everyone if order else everyone.view(group.size, -1).sum(0)
    return norms


def clip_grad_norm(params: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
    params = list(params)
    norm = total_norm(params, norm_type)
    torch.nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm
