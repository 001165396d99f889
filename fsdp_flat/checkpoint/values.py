"""Between a rank's pieces and the values of a state dict, for parameters and optimizer state alike."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._base.layout import Shape
from .._comm import Group
from .._storage.flat_param import FlatParamHandle
from .._storage.tensor_parallel import blocks_of
from . import _torch
from .blocks import in_block, joined, placed, whole_shape
from .piece_tensor import PieceTensor
from .ranks import pack


class Kind(Enum):
    WHOLE = auto()
    PIECES = auto()
    #: Cut along the first dimension, as `DTensor`s.
    ROWS = auto()
    #: Whole flat parameters' shards. Only a model has this form.
    FLAT = auto()


@dataclass(frozen=True)
class Form:
    """What a state dict is to hold."""

    kind: Kind
    to_cpu: bool = False
    #: False on a rank that only helps the first one to gather.
    kept: bool = True

    def device(self, handle: FlatParamHandle) -> torch.device | None:
        return None if not self.kept else torch.device("cpu") if self.to_cpu else handle.topology.device


def export(
    handle: FlatParamHandle,
    pieces: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    form: Form,
    action: str,
) -> list[Any]:
    """Values for tensors that are cut like the handle's parameters. All ranks must call it."""
    device = form.device(handle)
    split = blocks_of(handle) is not None
    if handle.transport.group.size == 1 and not split:
        if form.kind is Kind.WHOLE:
            return [copy_to(device, piece) for piece in pieces]
        return [p.cpu() if p is not None and form.to_cpu else p for p in pieces]
    if form.kind is Kind.PIECES or (form.kind is Kind.ROWS and split):
        return [
            None if piece is None else as_value(handle, index, piece.cpu() if form.to_cpu else piece)
            for index, piece in enumerate(pieces)
        ]
    with handle.assemble(pieces, dtype, action) as blocks:
        if form.kind is Kind.ROWS:
            return _as_dtensors(handle, blocks, form.to_cpu)
        return [copy_to(device, joined(handle, index, block)) for index, block in enumerate(blocks)]


def copy_to(device: torch.device | None, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A copy in memory of its own, unless either is None."""
    return None if tensor is None or device is None else tensor.to(device, copy=True)


def extent(handle: FlatParamHandle, index: int | None) -> tuple[Shape, int, Shape]:
    """Of a parameter, or the flat one: its shape, where this rank's piece starts, and the piece's shape."""
    if index is None:
        return (handle.layout.numel,), handle.cut.before.numel, (handle.cut.own.numel,)
    piece = handle.cut.own.pieces[index]
    return handle.layout.shapes[index], piece.start, piece.shape


def as_value(handle: FlatParamHandle, index: int | None, piece: torch.Tensor) -> torch.Tensor:
    """This rank's piece of something shaped like parameter `index`, or the flat one, as DCP can take it."""
    if index is not None and 0 in whole_shape(handle, index):
        return piece
    shape, start, _ = extent(handle, index)
    return placed(handle, index, PieceTensor(piece, shape, start, handle.transport.group))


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


def as_owned_value(
    handle: FlatParamHandle, owner: int, shape: Sequence[int], dtype: torch.dtype, whole: torch.Tensor | None
) -> PieceTensor:
    """A value that lies all on rank `owner`. There it is `whole`, or else new memory."""
    if owner != handle.cut.rank or whole is None:
        held = shape if owner == handle.cut.rank else (0,)
        whole = torch.empty(held, dtype=dtype, device=handle.params[0].device)
    return PieceTensor(whole, shape, 0, handle.transport.group)


def check_range(value: torch.Tensor, start: int, stop: int) -> None:
    """Refuse a value from which this rank cannot take elements `start` to `stop`."""
    if value.is_meta or value.layout is not torch.strided:
        raise ValueError("it is a meta or sparse tensor, but dense values are needed")
    if isinstance(value, PieceTensor) and start < stop and not value.start <= start < stop <= value.stop:
        raise ValueError(
            f"it holds elements {value.start} to {value.stop}, but this rank needs {start} to {stop}. It "
            "comes from another rank, world size or wrapping. Go through torch.distributed.checkpoint"
        )


def take_range(value: torch.Tensor, start: int, stop: int, shape: Sequence[int]) -> torch.Tensor:
    """Flat elements of a value, as a view if possible. For a `DTensor`, all ranks must call it."""
    if isinstance(value, PieceTensor):
        return take_range(value.local, start - value.start, stop - value.start, shape)
    if _torch.is_foreign(value):
        return take_range(_torch.gather_foreign(value), start, stop, shape).clone()
    if value.requires_grad:
        value = value.detach()
    if value.shape == shape:
        return value
    if start == stop:
        return value.new_empty(shape)
    flat = value.ravel() if stop - start == value.numel() else value.ravel()[start:stop]
    return flat if len(shape) == 1 else flat.view(shape)


def take_piece(handle: FlatParamHandle, index: int, value: torch.Tensor) -> torch.Tensor:
    piece = handle.cut.own.pieces[index]
    return take_range(in_block(handle, index, value), piece.start, piece.stop, piece.shape)


def _as_dtensors(handle: FlatParamHandle, wholes: list[torch.Tensor], to_cpu: bool) -> list[torch.Tensor]:
    from torch.distributed.tensor import DTensor, Replicate, Shard  # slow to import

    group, device, mesh = handle.transport.group, handle.topology.device, handle.options.device_mesh
    if mesh is None:
        assert group.process_group is not None
        key = ("mesh", device.type)
        mesh = group.cache[key] = group.cache.get(key) or DeviceMesh.from_group(
            group.process_group, device.type
        )
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    values = []
    for whole in wholes:
        if whole.dim() and whole.numel():
            rows = -(-len(whole) // group.size)
            local = whole[group.rank * rows : (group.rank + 1) * rows].clone()
            value: torch.Tensor = DTensor.from_local(
                local, mesh, placements, shape=whole.shape, stride=whole.stride()
            )
        else:
            value = whole.clone()
        values.append(value.cpu() if to_cpu else value)
    return values
