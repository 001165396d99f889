"""Values that are cut along the first dimension, as FSDP1 gives them. This module is slow to import."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardedTensorMetadata, ShardMetadata
from torch.distributed._shard.sharded_tensor.metadata import TensorProperties
from torch.distributed.device_mesh import DeviceMesh

from .._storage.flat_param import FlatParamHandle
from .piece_tensor import PieceTensor, restore_rows


def rows_of(shape: Sequence[int], rank: int, world_size: int) -> range:
    """The rows that a rank has, as `torch.chunk` cuts them."""
    step = -(-shape[0] // world_size)
    return range(shape[0])[rank * step : (rank + 1) * step]


class RowPiece(PieceTensor, ShardedTensor):
    """A piece of whole rows. torch's helpers take it for the `ShardedTensor` that FSDP1 would give."""

    # `ShardedTensor` has its own, which need what its constructor sets up.
    to, cpu, cuda, is_pinned = (getattr(torch.Tensor, name) for name in ("to", "cpu", "cuda", "is_pinned"))

    def __init__(self, *_: Any) -> None:
        pass

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore_rows, (self.local, tuple(self.shape), self.start)

    @property
    def _process_group(self) -> dist.ProcessGroup | None:
        return next((group.process_group for group in self.groups), None)

    def local_shards(self) -> list[Shard]:
        """This rank's rows and their place. A rank with no rows has no shard."""
        first = self.start // math.prod(self.shape[1:])
        place = self._place(range(first, first + len(self.local)), dist.get_rank())
        return [Shard(self.local, place)] if len(self.local) else []

    def metadata(self) -> ShardedTensorMetadata:
        """Where each rank's rows lie."""
        ranks = dist.get_process_group_ranks(self._process_group or dist.group.WORLD)
        cuts = {rank: rows_of(self.shape, at, len(ranks)) for at, rank in enumerate(ranks)}
        places = [self._place(rows, rank) for rank, rows in cuts.items() if rows]
        return ShardedTensorMetadata(places, self.shape, TensorProperties(self.dtype))

    def _place(self, rows: range, rank: int) -> ShardMetadata:
        offsets, sizes = [rows.start, *[0] * (self.ndim - 1)], [len(rows), *self.shape[1:]]
        return ShardMetadata(offsets, sizes, f"rank:{rank}/{self.device}")


def as_rows(handle: FlatParamHandle, whole: torch.Tensor, dtensor: bool) -> torch.Tensor:
    """A copy of this rank's rows of a whole tensor, as a `RowPiece` or a `DTensor`."""
    group, mesh = handle.transport.group, handle.options.device_mesh
    if not whole.dim() or not whole.numel():
        return whole.clone()
    rows = rows_of(whole.shape, group.rank, group.size)
    local = whole[rows.start : rows.stop].clone()
    if not dtensor:
        return RowPiece(local, whole.shape, rows.start * math.prod(whole.shape[1:]), [group])
    from torch.distributed import tensor  # slower still

    if mesh is None:
        key = "mesh", handle.topology.device.type
        if key not in group.cache:
            group.cache[key] = DeviceMesh.from_group(group.process_group, key[1])  # type: ignore[arg-type]
        mesh = group.cache[key]
    placements = [*[tensor.Replicate()] * (mesh.ndim - 1), tensor.Shard(0)]
    return tensor.DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
