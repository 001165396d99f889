"""`PieceTensor`, the value in a sharded state dict, and the boxes by which DCP saves and loads it."""

import functools
import math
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
_LOCAL |= {aten.empty_like, aten.zeros_like, aten.ones_like, aten.equal, aten.is_pinned, aten._pin_memory}
# A tensor names its group by a number, because DCP deep-copies a tensor's attributes.
GROUPS: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()


class Box(NamedTuple):
    """A block of a tensor whose elements are consecutive, from flat position `start`."""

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
def _boxes_by_offsets(shape: tuple[int, ...], start: int, stop: int) -> dict[tuple[int, ...], Box]:
    return {box.offsets: box for box in boxes(shape, start, stop)}


def join(
    part: torch.Tensor, shape: Sequence[int], slices: tuple[slice, ...], groups: list[Group]
) -> torch.Tensor:
    """The tensor of which each rank of `groups` has another part. All of them must call it."""
    whole = torch.zeros(tuple(shape), dtype=part.dtype, device=groups[0].device)
    whole[slices] = part
    for group in groups:  # bytes, of which all but one rank's are zero, so the sum is exact for any dtype
        group.run(f"gathered a tensor of {tuple(shape)}", dist.all_reduce, whole.view(torch.uint8))
    return whole.to(part.device)


class PieceTensor(torch.Tensor):
    """Has a whole tensor's shape, but holds only this rank's piece: `local`, from flat position `start`.

    `torch.distributed.checkpoint` saves and loads it with no exchange between ranks. It can be
    copied, moved, cast and pickled. What needs the other ranks' elements is refused.
    """

    local: torch.Tensor
    start: int
    _group: int | None

    __torch_function__ = no_torch_function

    def __new__(
        cls, local: torch.Tensor, shape: Sequence[int], start: int, group: Group | None = None
    ) -> "PieceTensor":
        self = _torch.shell(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.start, self._group = local, start, group and id(group)
        if group is not None:
            GROUPS[id(group)] = group
        return self

    @property
    def stop(self) -> int:
        return self.start + self.local.numel()

    def to_local(self) -> torch.Tensor:
        """This rank's piece, which may be empty."""
        return self.local

    def full_tensor(self) -> torch.Tensor:
        """The whole tensor. All ranks that share it must call this."""
        group = GROUPS.get(self._group or 0)
        if group is None:
            raise ShardedError(
                "A piece that was read from a file has no ranks to gather from. Load it first."
            )
        flat = join(self.local.reshape(-1), (self.numel(),), (slice(self.start, self.stop),), [group])
        return flat.view(self.shape)

    def detach(self) -> "PieceTensor":
        """As any tensor's. `state_dict` calls it on each value, and dispatching is slow."""
        return self._like(self.local.detach())

    def _like(self, local: torch.Tensor) -> "PieceTensor":
        return PieceTensor(local, self.shape, self.start, GROUPS.get(self._group or 0))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        first = next(each for each in tensors if isinstance(each, cls))
        if func is aten.new_empty.default and tuple(args[1]) == first.shape:
            return first._like(func(first.local, first.local.shape, **kwargs))
        alike = all(
            (each.shape, each.start, each.stop) == (first.shape, first.start, first.stop)
            if isinstance(each, cls)
            else each.dim() == 0 and each is not args[0]
            for each in tensors
        )
        if not alike or not (func.overloadpacket in _LOCAL or torch.Tag.pointwise in func.tags):
            raise ShardedError(
                f"{func} needs a whole tensor, but this value of a sharded state dict holds only one rank's "
                "piece. Use its full_tensor() on all ranks, its to_local(), or FULL_STATE_DICT."
            )
        local_args, local_kwargs = tree_map_only(cls, cls.to_local, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, first._like, func(*local_args, **local_kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PieceTensor, (self.local, tuple(self.shape), self.start)

    def __deepcopy__(self, memo: Any) -> "PieceTensor":
        return self._like(self.local.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PieceTensor(elements {self.start} to {self.stop} of {tuple(self.shape)}, {self.dtype})"

    # What `torch.distributed.checkpoint` asks of a tensor. It is slow to import, and here it has been.

    def __create_chunk_list__(self) -> list[Any]:
        if _torch.planning_a_broadcast():
            raise ShardedError(
                "BroadcastingTorchSaveReader needs every rank to hold one block of each tensor, but a piece "
                "is any number of them. Use model.load_state_dict(torch.load(path, mmap=True)), or "
                "set_model_state_dict with broadcast_from_rank0=True."
            )
        return self._chunks()

    def _chunks(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
            for box in _boxes_by_offsets(self.shape, self.start, self.stop).values()
        ]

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
        found = _boxes_by_offsets(self.shape, self.start, self.stop)
        if len(found) > 1 and _torch.running_writer_format() == "safetensors":
            raise ShardedError(
                f"A safetensors file holds one block of a tensor, but this rank's piece of `{index.fqn}` is "
                f"{len(found)} blocks. Take the state dict with ShardedStateDictConfig(_use_dtensor=True)."
            )
        box, local = found[tuple(index.offset)], self.local
        if local.shape != box.sizes:
            local = local.view(-1).narrow(0, box.start - self.start, math.prod(box.sizes)).view(box.sizes)
        if not (local.is_cpu and local.is_contiguous()):
            return local
        # A storage of just these bytes. The writer would clone a view, and keep every clone to the end.
        begin = int(local.storage_offset()) * local.itemsize
        return local.new_empty(0).set_(local.untyped_storage()[begin : begin + local.nbytes]).view(box.sizes)


torch.serialization.add_safe_globals([PieceTensor])
