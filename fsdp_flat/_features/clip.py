"""The norm of a sharded model's gradients over all ranks, and clipping by it."""

import collections
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._comm import Group
from .._runtime.operations import operation
from .._runtime.unit import modules_in
from .._storage.flat_param import FlatParamHandle, handle_of
from .._storage.tensor_parallel import split_groups
from .summon import check_sharded

_BLAS_NUMEL = 2**12


def check_reduced(handle: FlatParamHandle, param: torch.Tensor, call: str) -> None:
    """Refuse to act on a gradient that is not this rank's part of the average."""
    check_sharded(handle, call)
    if handle.gradient.unreduced is not None and handle.gradient.is_unreduced(param):
        raise RuntimeError(
            f"{call} found gradients of {handle.label} that no_sync has held back, so they are not averaged "
            "over the ranks. Run the last backward before a step outside no_sync."
        )


@operation("clip_grad_norm_")
@torch.no_grad()
def total_norm(params: Iterable[torch.Tensor], norm_type: float) -> torch.Tensor:
    """The norm that the plain model's gradients would have. All ranks must call it.

    A parameter that is not sharded is taken to have the same gradient on all ranks.
    """
    return _norm_of(_collect(params, norm_type), norm_type)


@operation("clip_grad_norm_")
@torch.no_grad()
def clip_grad_norm(params: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
    collected = _collect(params, norm_type)
    norm = _norm_of(collected, norm_type)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not (factor.is_cpu and factor == 1):  # on the CPU it costs nothing to look, and most steps need none
        for each in collected:
            for (_, device), grads in each.by_kind.items():
                torch._foreach_mul_(grads[::-1], factor.to(device))  # the last read may still be in cache
    return norm


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()`, which itself takes longer than clipping a small model."""
    found = {id(param): param for module in modules_in(model) for param in module._parameters.values()}
    return [param for param in found.values() if param is not None]


def _collect(params: Iterable[torch.Tensor], order: float) -> list["_Gradients"]:
    by_handle: dict[FlatParamHandle | None, list[torch.Tensor]] = collections.defaultdict(list)
    for param in params:
        by_handle[handle_of(param)].append(param)
    by_groups: dict[tuple[Group, ...], _Gradients] = {}
    for handle, members in by_handle.items():
        groups = (handle.transport.group, *split_groups(handle)) if handle else ()
        if groups not in by_groups:
            by_groups[groups] = _Gradients(groups, handle.topology.device if handle else members[0].device)
        by_groups[groups].add(handle, members, order)
    # The norm needs no replica, but all must clip alike.
    for replicas in {handle.topology.replicas for handle in by_handle if handle}:
        if replicas:
            replicas.channel.note_once("took the norm of the gradients (clip_grad_norm_)")
    return list(by_groups.values())


def _norm_of(collected: list["_Gradients"], order: float) -> torch.Tensor:
    if not collected:
        return torch.zeros(())
    present = [grad for each in collected for grad in each.grads if grad is not None]
    dtype = functools.reduce(torch.promote_types, {grad.dtype for grad in present} or {torch.float32})
    device = present[0].device if present else collected[0].device
    # torch takes the norm of each parameter's norm, so for order 0 it counts parameters.
    norms = [each.norms(order).to(device) for each in collected]
    return torch.linalg.vector_norm(torch.cat(norms), order).to(dtype.to_real())


class _Gradients:
    """The gradients that are sharded over the same groups."""

    def __init__(self, groups: tuple[Group, ...], device: torch.device) -> None:
        self.grads: list[torch.Tensor | None] = []
        #: Those that have elements, by dtype and device.
        self.by_kind: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)
        self._groups, self.device, self._dtype = groups, device, torch.float32
        self._count = 0  # of parameters, which unlike that of `grads` is the same on all ranks

    def add(self, handle: FlatParamHandle | None, params: list[torch.Tensor], order: float) -> None:
        if handle is not None and (handle.summoned or handle.gradient.unreduced is not None):
            for param in params:
                check_reduced(handle, param, "clip_grad_norm_")
        for param in params[:1] if handle else params:
            if param.dtype in (torch.float64, torch.complex128):
                self._dtype = torch.float64
        self._count += len(params)
        for grad in _grads_of(handle, params, padded=order > 0):
            self.grads.append(grad)
            if grad is not None and grad.numel():
                self.by_kind[grad.dtype, grad.device].append(grad)

    def norms(self, order: float) -> torch.Tensor:
        """Norms over all ranks, from which the total follows: one a rank, or for order 0 one a gradient."""
        # A missing piece counts as the value that changes nothing.
        blank = torch.full((), math.inf if order < 0 else 0.0, dtype=self._dtype, device=self.device)
        if order:
            found = [each.to(blank) for grads in self.by_kind.values() for each in _norms(grads, order)]
            norms = torch.linalg.vector_norm(torch.cat(found) if found else blank, order).view(1)
        else:
            norms = torch.stack([blank if g is None else g.count_nonzero().to(blank) for g in self.grads])
        action = f"took the {order:g}-norm of {self._count} gradients (clip_grad_norm_)"
        for group in self._groups:
            everyone = group.gather_small(action, norms)
            norms = everyone.view(-1) if order else everyone.sum(0)
        return norms


def _grads_of(
    handle: FlatParamHandle | None, params: list[torch.Tensor], padded: bool
) -> Sequence[torch.Tensor | None]:
    """In as few tensors as can be. Unless zeros of padding may come along, one for each original."""
    if handle is not None and handle.use_orig_params and padded:
        everyone = len(params) == len(handle.params) and all(map(operator.is_, params, handle.params))
        if everyone and (flat := handle.gradient.in_one_piece()) is not None:
            return [flat]
    elif handle is not None and not handle.use_orig_params and not padded:
        flat = params[0].grad
        return [None] * len(handle.originals) if flat is None else handle.cut.own.views(flat)
    return [param.grad for param in params]


def _norms(grads: list[torch.Tensor], order: float) -> Iterator[torch.Tensor]:
    """The norms of gradients of one dtype and device, several at a time."""
    dtype = grads[0].dtype
    if order == 2 and grads[0].is_cpu and dtype == torch.float32:
        # BLAS is twice as fast as torch's own norm on the CPU, and loses fewer digits.
        if large := [g if g.ndim == 1 else g.ravel() for g in grads if g.numel() > _BLAS_NUMEL]:
            yield torch.stack([grad.dot(grad) for grad in large]).sqrt()
        grads = [grad for grad in grads if grad.numel() <= _BLAS_NUMEL]
    if grads:
        yield torch.stack(torch._foreach_norm(grads, order, dtype=torch.promote_types(dtype, torch.float32)))
