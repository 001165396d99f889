"""The norm of a sharded model's gradients over all ranks, and clipping by it."""

import collections
import functools
import math
from collections.abc import Iterable

import torch

from .comm import Group
from .flat_param import FlatParamHandle, handle_of
from .runtime import RUNTIME
from .tensor_parallel import split_groups

_BLAS_NUMEL = 2**15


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
    by_handle: dict[FlatParamHandle | None, list[torch.Tensor]] = collections.defaultdict(list)
    for param in params:
        by_handle[handle_of(param)].append(param)
    by_groups: dict[tuple[Group, ...], _Gradients] = {}
    for handle, members in by_handle.items():
        groups = (handle.transport.group, *split_groups(handle)) if handle else ()
        device = handle.topology.device if handle else members[0].device
        by_groups.setdefault(groups, _Gradients(groups, device, norm_type)).add(handle, members)
    present = [grad for each in by_groups.values() for grad in each.grads if grad is not None]
    dtypes = {grad.dtype for grad in present} or {torch.float32}
    dtype = functools.reduce(torch.promote_types, dtypes).to_real()
    if not by_groups:
        return torch.zeros(())
    device = present[0].device if present else next(iter(by_groups.values())).device
    # torch takes the norm of each parameter's norm, so for order 0 it counts parameters.
    norms = [each.norms().to(device) for each in by_groups.values()]
    return torch.linalg.vector_norm(torch.cat(norms), norm_type).to(dtype)


class _Gradients:
    """The gradients that are sharded over the same groups. All ranks list as many, None or not."""

    def __init__(self, groups: tuple[Group, ...], device: torch.device, order: float) -> None:
        self.grads: list[torch.Tensor | None] = []
        self.device = device
        self._groups, self._order = groups, order
        self._dtype = torch.float32

    def add(self, handle: FlatParamHandle | None, params: list[torch.Tensor]) -> None:
        if handle is not None and (handle.summoned or handle.gradient.unreduced is not None):
            for param in params:
                check_reduced(handle, param, "clip_grad_norm_")
        if any(param.dtype.to_real() == torch.float64 for param in (params[:1] if handle else params)):
            self._dtype = torch.float64
        if handle is None or handle.use_orig_params or self._order > 0:
            self.grads += [param.grad for param in params]
        elif (flat := params[0].grad) is None:
            self.grads += [None] * len(handle.originals)
        else:  # the zeros of the padding would count
            self.grads += handle.cut.own.views(flat)

    def norms(self) -> torch.Tensor:
        """Norms over all ranks, from which the total norm follows."""
        norms, order = self._local_norms(), self._order
        action = f"took the {order:g}-norm of {len(self.grads)} gradients (clip_grad_norm_)"
        for group in self._groups:
            everyone = group.gather_small(action, norms)
            norms = everyone.view(-1) if order else everyone.sum(0)
        return norms

    def _local_norms(self) -> torch.Tensor:
        """One norm, or for order 0 one for each gradient."""
        order = self._order
        # A missing piece counts as the value that changes nothing.
        blank = torch.full((), math.inf if order < 0 else 0.0, dtype=self._dtype, device=self.device)
        by_kind: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = collections.defaultdict(list)
        for grad in self.grads:
            if grad is not None and grad.numel():
                by_kind[grad.dtype, grad.device].append(grad)
        if not order:
            return torch.stack([blank if g is None else g.count_nonzero().to(blank) for g in self.grads])
        found = [_each_norm(grads, order).to(blank) for grads in by_kind.values()]
        return torch.linalg.vector_norm(torch.cat([blank.view(1), *found]), order).view(1)


def _each_norm(grads: list[torch.Tensor], order: float) -> torch.Tensor:
    """The norms of gradients of one dtype and device, in any order."""
    dtype, squares = torch.promote_types(grads[0].dtype, torch.float32), []
    if order == 2 and grads[0].is_cpu and grads[0].dtype == torch.float32:
        # BLAS is twice as fast as torch's own norm on the CPU, and loses fewer digits.
        squares = [torch.dot(*[grad.reshape(-1)] * 2) for grad in grads if grad.numel() > _BLAS_NUMEL]
        grads = [grad for grad in grads if grad.numel() <= _BLAS_NUMEL]
    rest = torch._foreach_norm(grads, order, dtype=dtype) if grads else ()
    return torch.stack([*rest, *(square.sqrt() for square in squares)])


@torch.no_grad()
def clip_grad_norm(params: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
    params = list(params)
    norm = total_norm(params, norm_type)
    # On the CPU it costs nothing to look, and most steps need no clipping.
    if not (norm.is_cpu and max_norm / (norm + 1e-6) >= 1):
        torch.nn.utils.clip_grads_with_norm_([p for p in params if p.numel()], max_norm, norm)
    return norm
