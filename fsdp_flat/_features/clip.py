"""The norm of a sharded model's gradients over all ranks, and clipping by it."""

import collections
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .._comm import Group
from .._params.place import Place
from .._runtime.operations import operation
from .._runtime.unit import modules_in
from .._storage.flat_param import FlatParamHandle, handle_of
from .._storage.tensor_parallel import split_groups
from .summon import check_sharded

_CPU = torch.device("cpu")
_BLAS_NUMEL = 2**12
#: Tensors with the index of the parameter that each is cut like, or None for a whole shard.
_Pieces = list[tuple[int | None, torch.Tensor | None]]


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
def total_norm(pieces: Iterable[tuple[Place | None, torch.Tensor | None]], norm_type: float) -> torch.Tensor:
    """The norm that the whole tensors would have. All ranks must call it.

    A tensor with no place is not sharded, and is taken to be the same on all ranks.
    """
    with _torch.without_torch_function():
        by_handle: dict[FlatParamHandle | None, _Pieces] = collections.defaultdict(list)
        for place, piece in pieces:
            handle, index = (place.access.handle, place.index) if place else (None, None)
            by_handle[handle].append((index, piece))
        _check_same_tensors(by_handle)
        return _norm_of(_collect(by_handle, norm_type), norm_type)


def _check_same_tensors(by_handle: dict[FlatParamHandle | None, _Pieces]) -> None:
    """Ranks leave out their empty pieces, so a loop over gradients may bring different ones here."""
    given: dict[Group, set[tuple[str, str, int]]] = {}
    for handle, pieces in by_handle.items():
        if handle is not None and handle.use_orig_params:
            own, parts = handle.cut.own.pieces, handle.layout.parts
            given.setdefault(handle.transport.group, set()).update(
                (handle.label, handle.names[at], len(parts(at)))
                for at, piece in pieces
                if at is not None and piece is not None and own[at].numel and not own[at].whole
            )
    for group, mine in given.items():
        said = group.channel.agree("began a norm (clip_grad_norm_)", value=frozenset(mine)).values
        for tensor in sorted(frozenset().union(*said)):
            if sum(ranks.bit_count() for each, ranks in said.items() if tensor in each) != tensor[2]:
                raise RuntimeError(
                    f"Only some ranks asked for a norm of `{tensor[1]}`. An empty piece has no gradient, so "
                    "do not skip the call where `grad` is None: give it an empty list there."
                )


@operation("clip_grad_norm_")
@torch.no_grad()
def clip_grad_norm(params: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
    with _torch.without_torch_function():
        members = collections.defaultdict(list)
        for param in params:
            members[handle_of(param)].append(param)
        by_handle = {handle: _gradients(handle, each, norm_type) for handle, each in members.items()}
        collected = _collect(by_handle, norm_type)
        norm = _norm_of(collected, norm_type)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        # On the CPU it costs nothing to look, and most steps need none.
        if not (factor.is_cpu and factor == 1):
            for each in collected:
                for (_, device), grads in each.by_kind.items():
                    torch._foreach_mul_(grads[::-1], factor.to(device))  # the last read may still be in cache
        return norm


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()`, which itself takes longer than clipping a small model."""
    found = {id(param): param for module in modules_in(model) for param in module._parameters.values()}
    return [param for param in found.values() if param is not None]


def _gradients(handle: FlatParamHandle | None, params: list[torch.Tensor], order: float) -> _Pieces:
    """In as few tensors as can be."""
    if handle is None or not handle.use_orig_params:
        return [(None, param.grad) for param in params]
    everyone = len(params) == len(handle.params) and all(map(operator.is_, params, handle.params))
    if order > 0 and everyone and (flat := handle.gradient.in_one_piece()) is not None:
        return [(None, flat)]
    return [(handle.place_of(param).index, param.grad) for param in params]


def _collect(by_handle: dict[FlatParamHandle | None, _Pieces], order: float) -> list["_Norm"]:
    by_groups: dict[tuple[Group, ...], _Norm] = {}
    for handle, pieces in by_handle.items():
        groups = (handle.transport.group, *split_groups(handle)) if handle else ()
        if groups not in by_groups:
            present = (piece.device for _, piece in pieces if piece is not None)
            by_groups[groups] = _Norm(groups, handle.topology.device if handle else next(present, _CPU))
        by_groups[groups].add(handle, pieces, order)
    # The norm needs no replica, but all must clip alike.
    for replicas in {handle.topology.replicas for handle in by_handle if handle}:
        if replicas:
            replicas.channel.note_once("took the norm of the gradients (clip_grad_norm_)")
    return list(by_groups.values())


def _norm_of(collected: list["_Norm"], order: float) -> torch.Tensor:
    if not collected:
        return torch.zeros(())
    kinds = [kind for each in collected for kind in each.by_kind]
    dtypes = {dtype for each in collected for dtype in each.dtypes}
    dtype = functools.reduce(torch.promote_types, dtypes or {torch.float32})
    device = kinds[0][1] if kinds else collected[0].device
    # torch takes the norm of each tensor's norm, so for order 0 it counts tensors.
    norms = [each.norms(order).to(device) for each in collected]
    return torch.linalg.vector_norm(torch.cat(norms), order).to(dtype.to_real())


class _Norm:
    """Over the tensors that are sharded over the same groups."""

    def __init__(self, groups: tuple[Group, ...], device: torch.device) -> None:
        #: The pieces that have elements, by dtype and device.
        self.by_kind: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)
        self.dtypes: set[torch.dtype] = set()
        self._groups, self.device = groups, device
        self._nonzero: set[Hashable] = set()  # for order 0

    def add(self, handle: FlatParamHandle | None, pieces: _Pieces, order: float) -> None:
        if handle is not None and (handle.summoned or handle.gradient.unreduced is not None):
            given = {_torch.storage_id(piece) for _, piece in pieces if piece is not None}
            for param in handle.params:
                if handle.summoned or (param.grad is not None and _torch.storage_id(param.grad) in given):
                    check_reduced(handle, param, "clip_grad_norm_")
        if handle is not None and order <= 0 and not handle.use_orig_params:  # without the padding
            flats = [piece for index, piece in pieces if index is None and piece is not None]
            pieces = [each for flat in flats for each in enumerate(handle.cut.own.views(flat))] or pieces
        for number, (index, piece) in enumerate(pieces):
            if piece is None and handle and index is not None and not handle.cut.own.pieces[index].numel:
                self.dtypes.update([handle.gradient.dtype] if handle.params[index].requires_grad else [])
            elif piece is not None:
                self.dtypes.add(piece.dtype)
                if piece.numel():
                    self.by_kind[piece.dtype, piece.device].append(piece)
                if not order and piece.any():
                    self._nonzero.add((handle.label, handle.names[index or 0]) if handle else number)

    def norms(self, order: float) -> torch.Tensor:
        """Norms over all ranks, from which the total follows: one a rank, or for order 0 one a tensor."""
        action = f"took the {order:g}-norm of its gradients or weights (clip_grad_norm_)"
        if not order:
            for group in self._groups:
                self._nonzero.update(*group.channel.agree(action, value=frozenset(self._nonzero)).values)
            return torch.ones(len(self._nonzero))
        # A missing piece counts as the value that changes nothing. A rank with none cannot know the dtype.
        blank = torch.full((), math.inf if order < 0 else 0.0, dtype=torch.float64, device=self.device)
        found = [each.to(blank) for pieces in self.by_kind.values() for each in _norms(pieces, order)]
        norms = torch.linalg.vector_norm(torch.cat(found) if found else blank, order).view(1)
        for group in self._groups:
            norms = group.gather_small(action, norms).view(-1)
        return norms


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
