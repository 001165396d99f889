"""`PieceTensor`, the value in a sharded state dict, and the boxes by which DCP saves and loads it."""

import functools
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base._torch import no_torch_function
from .._comm import Group
from ..errors import ShardedError
from . import _torch

aten = torch.ops.aten
# Besides pointwise operations, these treat each element by itself.
_LOCAL = {aten.detach, aten.alias, aten.clone, aten._to_copy, aten.copy_, aten.zero_, aten.fill_}
_LOCAL |= {aten.empty_like, aten.zeros_like, aten.ones_like, aten.is_pinned, aten._pin_memory}
_LOCAL_TESTS = {aten.equal.default, aten.allclose.default, aten.all.default, aten.any.default}
# A tensor names its group by a number, because DCP deep-copies a tensor's attributes.
_GROUPS: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()
#: A tensor-parallel rank's part of a tensor: where it begins in each dimension, and its sizes.
Block = tuple[tuple[int, ...], tuple[int, ...]]


class Box(NamedTuple):
    """A rectangular part of a tensor whose elements are consecutive, from flat position `start`."""

    start: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Cover a flat range of an n-D tensor with at most 2n-1 boxes."""
    if not shape and start < stop:
        yield Box(0, (), ())
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while shape and start < stop:
        dim = next(dim for dim, step in enumerate(strides) if start % step == 0 and step <= stop - start)
        offsets = tuple(start // step % size for step, size in zip(strides, shape, strict=True))
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        yield Box(start, offsets, (*[1] * dim, count, *shape[dim + 1 :]))
        start += count * strides[dim]


@functools.lru_cache(4096)  # DCP asks for a tensor's boxes several times, and most tensors are like others
def _boxes_by_offsets(block: Block, start: int, stop: int) -> dict[tuple[int, ...], Box]:
    corner, sizes = block
    if len(corner) != len(sizes):
        raise ShardedError(
            "Tensor-parallel ranks have different flat parameters under one name, which DCP would take "
            "for copies. Use SHARDED_STATE_DICT and optim_state_dict, or save_checkpoint."
        )
    return {tuple(map(operator.add, corner, box.offsets)): box for box in boxes(sizes, start, stop)}


def slices_of(block: Block) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(*block, strict=True))


class PieceTensor(torch.Tensor):
    """Has a whole tensor's shape, but holds only this rank's piece: `local`, from flat position `start`.

    `torch.distributed.checkpoint` saves and loads it with no exchange between ranks. It can be
    copied, moved, cast, compared and pickled. What needs the other ranks' elements is refused.
    Under tensor parallelism, `start` counts within `block`.
    """

    local: torch.Tensor
    start: int
    block: Block | None
    _groups: tuple[int, ...]

    __torch_function__ = no_torch_function

    def __new__(
        cls,
        local: torch.Tensor,
        shape: Sequence[int],
        start: int,
        groups: Sequence[Group] = (),
        block: Block | None = None,
    ) -> "PieceTensor":
        self = _torch.shell(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.start, self.block, self._groups = local, start, block, tuple(map(id, groups))
        for group in groups:
            _GROUPS[id(group)] = group
        return self

    @property
    def stop(self) -> int:
        return self.start + self.local.numel()

    @property
    def groups(self) -> list[Group]:
        """The groups whose ranks have the other pieces. A piece that was read from a file has none."""
        return [_GROUPS[number] for number in self._groups if number in _GROUPS]

    def to_local(self) -> torch.Tensor:
        """This rank's piece, which may be empty."""
        return self.local

    def full_tensor(self) -> torch.Tensor:
        """The whole tensor. All ranks that share it must call this."""
        if not (groups := self.groups):
            raise ShardedError(
                "A piece that was read from a file has no ranks to gather from. Load it first."
            )
        whole = block = torch.zeros(self._block()[1], dtype=self.dtype, device=groups[0].device)
        block.view(-1)[self.start : self.stop] = self.local.reshape(-1)
        if self.block:
            whole = block.new_zeros(self.shape)
            whole[slices_of(self.block)] = block
        # Each byte is zero on all ranks but one, so the sum is exact for any dtype.
        for group in groups:
            action = f"gathered a tensor of {tuple(self.shape)}"
            group.run(action, dist.all_reduce, whole.view(-1).view(torch.uint8))
        return whole.to(self.device)

    def detach(self) -> "PieceTensor":
        """As any tensor's. `state_dict` calls it on each value, and dispatching is slow."""
        return self._like(self.local.detach())

    def _like(self, local: torch.Tensor) -> "PieceTensor":
        return type(self)(local, self.shape, self.start, self.groups, self.block)

    def _block(self) -> Block:
        return self.block or ((0,) * self.ndim, tuple(self.shape))

    def _lines_up_with(self, other: torch.Tensor) -> bool:
        """Whether an elementwise operation may pair `local` with what this rank has of `other`."""
        if isinstance(other, PieceTensor):
            return all(getattr(other, n) == getattr(self, n) for n in ("shape", "start", "stop", "block"))
        # Optimizer state that waits for its first step may meet its parameter, as in schedule-free `train()`.
        return other.shape == self.local.shape

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        first = next(each for each in tensors if isinstance(each, PieceTensor))
        if func is aten.new_empty.default and tuple(args[1]) == first.shape:
            return first._like(func(first.local, first.local.shape, **kwargs))
        is_local = func in _LOCAL_TESTS or func.overloadpacket in _LOCAL or torch.Tag.pointwise in func.tags
        if not is_local or not all(
            first._lines_up_with(each) or (each.dim() == 0 and each is not args[0]) for each in tensors
        ):
            raise ShardedError(
                f"{func} needs a whole tensor, but this value of a sharded state dict holds only one rank's "
                "piece. Use its full_tensor() on all ranks, its to_local(), or FULL_STATE_DICT."
            )
        local_args, local_kwargs = tree_map_only(PieceTensor, PieceTensor.to_local, (args, kwargs or {}))
        result = func(*local_args, **local_kwargs)
        if func in _LOCAL_TESTS or result is args[0]:
            return result
        return tree_map_only(torch.Tensor, first._like, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PieceTensor, (self.local, tuple(self.shape), self.start, (), self.block)

    def __deepcopy__(self, memo: Any) -> "PieceTensor":
        return self._like(self.local.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PieceTensor(elements {self.start} to {self.stop} of {tuple(self.shape)}, {self.dtype})"

    # What `torch.distributed.checkpoint` asks of a tensor. It is slow to import, and here it has been.

    def __create_chunk_list__(self) -> list[Any]:
        if id(self) in _CHUNK_LISTS:
            raise ShardedError(
                "BroadcastingTorchSaveReader needs every rank to hold one block of each tensor, but a piece "
                "is any number of them. Use model.load_state_dict(torch.load(path, mmap=True)), or "
                "set_model_state_dict with broadcast_from_rank0=True."
            )
        chunks = _CHUNK_LISTS[id(self)] = _ChunkList(self._chunks())
        chunks.tensor = self
        return chunks

    def _chunks(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        found = _boxes_by_offsets(self._block(), self.start, self.stop)
        return [ChunkStorageMetadata(torch.Size(at), torch.Size(box.sizes)) for at, box in found.items()]

    def __create_write_items__(self, key: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self._chunks()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        found = _boxes_by_offsets(self._block(), self.start, self.stop)
        box, part = found[tuple(index.offset)], self.local
        if part.shape != box.sizes:
            part = part.view(-1).narrow(0, box.start - self.start, math.prod(box.sizes)).view(box.sizes)
        if part.is_cpu and part.is_contiguous():
            # A storage of just these bytes. The writer would clone a view, and keep every clone to the end.
            begin = int(part.storage_offset()) * part.itemsize
            part = part.new_empty(0).set_(part.untyped_storage()[begin : begin + part.nbytes]).view(box.sizes)
        return part if len(found) == 1 else part.as_subclass(_OneOfSeveral)


class _ChunkList(list[Any]):
    """A tensor's boxes. Planners drop this list at once, but for that of `BroadcastingTorchSaveReader`."""

    tensor: PieceTensor  # so that its id stays its own


_CHUNK_LISTS: "weakref.WeakValueDictionary[int, _ChunkList]" = weakref.WeakValueDictionary()


class _OneOfSeveral(torch.Tensor):
    """One of a piece's boxes. DCP's safetensors writer, which reads by address, would keep only the last."""

    def data_ptr(self) -> int:
        raise ShardedError(
            "A safetensors file holds one block of a tensor, but this rank's piece is several. Take the "
            "state dict under state_dict_type(model, SHARDED_STATE_DICT), which cuts it into rows."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)


def restore_rows(local: torch.Tensor, shape: Sequence[int], start: int) -> PieceTensor:
    """What files name in place of `RowPiece`, whose module is imported only when it is needed."""
    from .rows import RowPiece

    return RowPiece(local, shape, start)


torch.serialization.add_safe_globals([PieceTensor, restore_rows])
