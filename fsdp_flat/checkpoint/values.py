"""Between a rank's pieces and the values of a state dict, for parameters and optimizer state alike.

`export` is the way out, to any `Form`. `Extent.take` is the way in, from any kind of value.
"""

import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from .._base.layout import Shape
from .._comm import Group
from .._storage.flat_param import FlatParamHandle
from .._storage.tensor_parallel import blocks_of, split_groups
from . import _torch
from .piece_tensor import Block, PieceTensor, slices_of
from .ranks import pack

_GO_THROUGH_DCP = "Go through torch.distributed.checkpoint."


class Kind(Enum):
    WHOLE = auto()
    #: `PieceTensor`s that share the model's memory.
    PIECES = auto()
    #: Copies that are cut along the first dimension, as `RowPiece`s or as `DTensor`s.
    ROWS = auto()
    DTENSORS = auto()
    #: The shards of flat parameters. Only a model has this form.
    FLAT = auto()


@dataclass(frozen=True)
class Form:
    """What a state dict is to hold."""

    kind: Kind
    to_cpu: bool = False
    #: False on a rank that only helps the first one to gather.
    kept: bool = True

    @property
    def is_snapshot(self) -> bool:
        """Whether the values stay as they are when training goes on."""
        return self.kind not in (Kind.PIECES, Kind.FLAT)

    def device(self, handle: FlatParamHandle) -> torch.device:
        return torch.device("cpu") if self.to_cpu else handle.topology.device


class Extent(NamedTuple):
    """This rank's part of a tensor of `shape`: flat elements from `start`, as a tensor of shape `held`."""

    shape: Shape
    start: int
    held: Shape
    groups: Sequence[Group]
    block: Block | None = None

    @classmethod
    def of(cls, handle: FlatParamHandle, index: int | None) -> "Extent":
        """For anything that is cut like parameter `index`. None stands for the flat parameter."""
        cut, blocks, groups = handle.cut, blocks_of(handle), [handle.transport.group]
        if index is None:
            shape, start, held = (handle.layout.numel,), cut.before.numel, (cut.own.numel,)
        else:
            piece = cut.own.pieces[index]
            shape, start, held = handle.layout.shapes[index], piece.start, piece.shape  # type: ignore[assignment]
        if not blocks:
            return cls(shape, start, held, groups)
        corner = tuple(each.start for each in blocks[index or 0].slices)
        if index is None:  # No whole tensor holds it. A corner of too many dimensions only tells ranks apart.
            return cls(shape, start, held, groups, ((0, *corner), shape))
        return cls(whole_shape(handle, index), start, held, groups + split_groups(handle), (corner, shape))

    @classmethod
    def owned(cls, handle: FlatParamHandle, owner: int, shape: Sequence[int]) -> "Extent":
        """For optimizer state that lies all on rank `owner`."""
        return cls(
            tuple(shape), 0, tuple(shape) if owner == handle.cut.rank else (0,), [handle.transport.group]
        )

    @property
    def is_empty(self) -> bool:
        """Whether all elements are on other ranks."""
        return 0 in self.held and 0 not in self.shape

    def wrap(self, piece: torch.Tensor) -> torch.Tensor:
        """This rank's piece as a value that DCP can take."""
        return (
            piece if 0 in self.shape else PieceTensor(piece, self.shape, self.start, self.groups, self.block)
        )

    def check(self, value: torch.Tensor, what: str, error: type[Exception] = ValueError) -> None:
        """Refuse a value from which `take` cannot get this rank's piece. It needs no other rank."""
        if problem := self._problem(value):
            raise error(f"Cannot load {what}: {problem}")

    def _problem(self, value: torch.Tensor) -> str | None:
        if type(value) is PieceTensor and value.block != self.block:
            return f"it comes from another tensor-parallel rank or mesh. {_GO_THROUGH_DCP}"
        if value.shape != self.shape:
            return f"it has shape {tuple(value.shape)}, but the parameter has {self.shape}."
        if value.is_meta or value.layout is not torch.strided:
            return "it is a meta or sparse tensor, but dense values are needed."
        if not isinstance(value, PieceTensor):
            return None
        start, stop = self.start, self.start + math.prod(self.held)
        if not _torch.is_foreign(value):
            fits = start == stop or value.start <= start < stop <= value.stop
        else:  # Rows, which `take` gathers. Those from a file must be cut as this model's ranks would.
            from .rows import rows_of

            rows = rows_of(self.shape, self.groups[0].rank, self.groups[0].size)
            start, stop = (row * math.prod(self.shape[1:]) for row in (rows.start, rows.stop))
            fits = bool(value.groups) or (value.start, value.stop) == (start, stop)
        if not fits:
            return (
                f"it holds elements {value.start} to {value.stop}, but this rank needs {start} to {stop}. It "
                f"comes from another rank, world size or wrapping. {_GO_THROUGH_DCP}"
            )
        return None

    def take(self, value: torch.Tensor, keep: bool = False) -> torch.Tensor:
        """This rank's piece of a value. For one of torch's distributed tensors, all ranks must call it.

        It is a view if possible. With `keep`, that of a whole tensor is a copy, so the whole can be freed.
        """
        start, numel = self.start, math.prod(self.held)
        if _torch.is_foreign(value):
            if not isinstance(value, PieceTensor):
                return self.take(_torch.gather_foreign(value), keep=True)
            rows = PieceTensor(value.local, value.shape, value.start, value.groups or self.groups[:1])
            return self.take(rows.full_tensor(), keep=True)
        if isinstance(value, PieceTensor):
            start -= value.start
            value, keep = value.local, False
        elif self.block and self.block[1] != self.shape:
            value = value[slices_of(self.block)]
        if value.requires_grad:
            value = value.detach()
        if value.shape != self.held:
            value = (
                value.ravel()[start : start + numel].view(self.held) if numel else value.new_empty(self.held)
            )
        return value.clone() if keep and numel else value


def whole_shape(handle: FlatParamHandle, index: int) -> Shape:
    """The shape that a parameter has in the plain model."""
    blocks = blocks_of(handle)
    return tuple(blocks[index].shape) if blocks else handle.layout.shapes[index]


def as_value(handle: FlatParamHandle, index: int | None, piece: torch.Tensor) -> torch.Tensor:
    """This rank's piece of something shaped like parameter `index`, or the flat one, as DCP can take it."""
    return Extent.of(handle, index).wrap(piece)


def as_owned_value(
    handle: FlatParamHandle, owner: int, shape: Sequence[int], dtype: torch.dtype, whole: torch.Tensor | None
) -> torch.Tensor:
    """A value that lies all on rank `owner`. There it is `whole`, or else new memory."""
    extent = Extent.owned(handle, owner, shape)
    if whole is None or extent.is_empty:
        whole = torch.empty(extent.held, dtype=dtype, device=handle.params[0].device)
    return extent.wrap(whole)


def is_cut(handle: FlatParamHandle) -> bool:
    """Whether a rank has only part of the handle's parameters."""
    return handle.transport.group.size > 1 or blocks_of(handle) is not None


def export(
    handle: FlatParamHandle,
    pieces: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    form: Form,
    action: str,
) -> list[Any]:
    """Values for tensors that are cut like the handle's parameters. All ranks must call it."""
    if is_cut(handle) and form.is_snapshot and not blocks_of(handle):
        with handle.assemble(pieces, dtype, action) as wholes:
            return [from_whole(handle, whole, form) for whole in wholes]
    return [
        None
        if piece is None
        else from_piece(handle, as_value(handle, at, piece) if is_cut(handle) else piece, form)
        for at, piece in enumerate(pieces)
    ]


def from_whole(handle: FlatParamHandle, whole: torch.Tensor, form: Form) -> torch.Tensor | None:
    """A snapshot of a gathered tensor."""
    if form.kind is Kind.WHOLE:
        return whole.to(form.device(handle), copy=True) if form.kept else None
    from .rows import as_rows  # slow to import

    return as_rows(handle, whole, form.kind is Kind.DTENSORS).to(form.device(handle))


def from_piece(handle: FlatParamHandle, value: torch.Tensor, form: Form) -> torch.Tensor | None:
    """What `form` wants of a value that is not gathered with its flat parameter. All ranks must call it."""
    if form.kind is Kind.WHOLE:
        return from_whole(handle, value.full_tensor() if isinstance(value, PieceTensor) else value, form)
    return value.to("cpu" if form.to_cpu else value.device, copy=form.is_snapshot)


def share_scalars(group: Group, action: str, slots: list[tuple[Any, Any]]) -> None:
    """Make each 0-D piece at `container[key]` whole, as DCP's staging takes it for a plain number."""
    if slots and group.size > 1:
        pieces = [container[key].local for container, key in slots]
        mine = {at: piece for at, piece in enumerate(pieces) if piece.numel()}
        for said in group.channel.agree(action, value=pack(mine)).values:
            for at, scalar in pickle.loads(said).items():
                container, key = slots[at]
                container[key] = scalar.to(pieces[at].device)


def as_shard(
    handle: FlatParamHandle, pieces: Sequence[torch.Tensor | None], dtype: torch.dtype
) -> torch.Tensor:
    """Lay a piece of each original end to end in new memory. None and the padding become zeros."""
    own, device = handle.cut.own, handle.params[0].device
    blanks = [*own.gaps, *((p.offset, p.offset + p.numel) for p in own.filled if pieces[p.param] is None)]
    parts = {begin: torch.zeros(end - begin, dtype=dtype, device=device) for begin, end in blanks}
    parts |= {
        p.offset: piece.ravel().to(device) for p in own.filled if (piece := pieces[p.param]) is not None
    }
    return torch.cat([parts[begin] for begin in sorted(parts)])
