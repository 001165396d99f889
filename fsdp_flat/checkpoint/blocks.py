"""State dict values of tensor-parallel parameters: they have the whole shape, not that of a rank's block."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .._comm import Group
from .._params.tensor_parallel import Block
from .._storage.flat_param import FlatParamHandle
from .._storage.tensor_parallel import blocks_of, split_groups
from ..errors import ShardedError
from . import _torch
from .piece_tensor import GROUPS, PieceTensor, join


class BlockPiece(PieceTensor):
    """A piece of a block, which begins at `corner` of the whole tensor. `start` counts within the block."""

    sizes: tuple[int, ...]
    corner: tuple[int, ...]
    _groups: tuple[int, ...]

    @classmethod
    def of(
        cls, piece: PieceTensor, shape: Sequence[int], corner: Sequence[int], groups: Sequence[Group] = ()
    ) -> "BlockPiece":
        self: Any = cls(piece.local, shape, piece.start, GROUPS.get(piece._group or 0))
        self.sizes, self.corner, self._groups = tuple(piece.shape), tuple(corner), tuple(map(id, groups))
        GROUPS.update({id(group): group for group in groups})
        return self

    def in_block(self) -> PieceTensor:
        return PieceTensor(self.local, self.sizes, self.start, GROUPS.get(self._group or 0))

    def full_tensor(self) -> torch.Tensor:
        slices = tuple(slice(at, at + size) for at, size in zip(self.corner, self.sizes, strict=True))
        return join(self.in_block().full_tensor(), self.shape, slices, [GROUPS[n] for n in self._groups])

    def _like(self, local: torch.Tensor) -> "BlockPiece":
        return self.of(
            self.in_block()._like(local), self.shape, self.corner, [GROUPS[n] for n in self._groups]
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restored, (self.in_block(), tuple(self.shape), self.corner)

    def _chunks(self) -> list[Any]:
        if len(self.corner) != self.dim():
            raise ShardedError(
                "Tensor-parallel ranks have different flat parameters under one name, which DCP would take "
                "for copies. Use SHARDED_STATE_DICT and optim_state_dict, or save_checkpoint."
            )
        return [
            dataclasses.replace(chunk, offsets=self._shifted(chunk.offsets, 1))
            for chunk in self.in_block()._chunks()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.in_block().__get_tensor_shard__(type(index)(index.fqn, self._shifted(index.offset, -1)))

    def _shifted(self, offsets: Sequence[int], sign: int) -> torch.Size:
        return torch.Size(at + sign * corner for at, corner in zip(offsets, self.corner, strict=True))


def _restored(piece: PieceTensor, shape: Sequence[int], corner: Sequence[int]) -> BlockPiece:
    return BlockPiece.of(piece, shape, corner)


torch.serialization.add_safe_globals([_restored])


def whole_shape(handle: FlatParamHandle, index: int) -> tuple[int, ...]:
    """The shape that a parameter has in the plain model."""
    blocks = blocks_of(handle)
    return tuple(blocks[index].shape) if blocks else handle.layout.shapes[index]


def placed(handle: FlatParamHandle, index: int | None, piece: PieceTensor) -> PieceTensor:
    """A piece of a block as a piece of the whole parameter. None stands for the flat parameter."""
    blocks = blocks_of(handle)
    if not blocks:
        return piece
    if index is None:
        return BlockPiece.of(piece, piece.shape, _corner(blocks, None))
    return BlockPiece.of(piece, blocks[index].shape, _corner(blocks, index), split_groups(handle))


def joined(handle: FlatParamHandle, index: int, block: torch.Tensor) -> torch.Tensor:
    """The whole tensor of which this rank has a block. The tensor-parallel ranks must all call it."""
    blocks = blocks_of(handle)
    return join(block, blocks[index].shape, blocks[index].slices, split_groups(handle)) if blocks else block


def in_block(handle: FlatParamHandle, index: int | None, value: Any) -> Any:
    """What lies in this rank's block of a value with the parameter's whole shape. Others pass as they are."""
    blocks = blocks_of(handle)
    if blocks and isinstance(value, BlockPiece) and value.corner != _corner(blocks, index):
        raise _elsewhere(handle, index)
    if not blocks or index is None or not torch.is_tensor(value) or value.shape != blocks[index].shape:
        return value
    slices, shape, piece = blocks[index].slices, handle.layout.shapes[index], handle.cut.own.pieces[index]
    if isinstance(value, PieceTensor):
        if not isinstance(value, BlockPiece) or value.sizes != shape:
            raise _elsewhere(handle, index)
        return value.in_block()
    if _torch.is_foreign(value):  # only the piece is kept, as a whole state dict's values wait their turn
        return PieceTensor(piece.of(_torch.gather_foreign(value)[slices]).clone(), shape, piece.start)
    return value[slices]


def _corner(blocks: list[Block], index: int | None) -> tuple[int, ...]:
    # No whole tensor holds a flat parameter. Its corner has too many dimensions, and only tells ranks apart.
    starts = tuple(each.start for each in blocks[index or 0].slices)
    return (0, *starts) if index is None else starts


def _elsewhere(handle: FlatParamHandle, index: int | None) -> ValueError:
    return ValueError(
        f"The value for `{handle.names[index or 0]}` comes from another tensor-parallel rank or mesh. Go "
        "through torch.distributed.checkpoint"
    )
