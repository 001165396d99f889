"""Tensor-parallel `DTensor` parameters, which are sharded further over the data-parallel ranks.

A block is the part of a `DTensor` that one tensor-parallel rank has. Wrapping puts a plain parameter
with the block in the `DTensor`'s place, so handles, gradients and optimizers see nothing unusual.
Modules get a `DTensor` again whenever the block is whole.
"""

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

BLOCK = "_tensor_parallel_block"  # an attribute of the parameter that has taken a DTensor's place
REPLACED = WeakIdKeyDictionary()


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # its module is slow to import


def local_of(tensor: Any) -> Any:
    with torch.no_grad():
        return tensor.to_local() if is_dtensor(tensor) else tensor


@dataclasses.dataclass(frozen=True)
class Block:
    """All that a `DTensor` is, but for its values."""

    kind: Any
    mesh: DeviceMesh
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]
    began_on_meta: bool = False

    @classmethod
    def of(cls, dtensor: Any) -> "Block":
        return cls(type(dtensor), dtensor.device_mesh, dtensor.placements, dtensor.shape, dtensor.stride())

    def as_dtensor(self, local: torch.Tensor) -> torch.Tensor:
        return self.kind.from_local(local, self.mesh, self.placements, shape=self.shape, stride=self.stride)

    @functools.cached_property
    def slices(self) -> tuple[slice, ...]:
        """Where this rank's block lies in the whole tensor."""
        ranges = [range(size) for size in self.shape]
        for axis, placement in enumerate(self.placements):
            if placement.is_shard():
                whole, rank = ranges[placement.dim], self.mesh.get_local_rank(axis)
                step = -(-len(whole) // self.mesh.size(axis))  # as `torch.chunk` cuts
                ranges[placement.dim] = whole[rank * step : (rank + 1) * step]
        return tuple(slice(each.start, each.stop) for each in ranges)

    @functools.cached_property
    def split_over(self) -> tuple[dist.ProcessGroup, ...]:
        """The groups whose ranks have different blocks."""
        axes = (axis for axis, placement in enumerate(self.placements) if placement.is_shard())
        return tuple(self.mesh.get_group(axis) for axis in axes if self.mesh.size(axis) > 1)


def block_of(param: torch.Tensor) -> Any:
    return vars(param).get(BLOCK)


def split_over(param: torch.Tensor) -> tuple[dist.ProcessGroup, ...]:
    """Parameters share a flat parameter only if this is the same, so replicas have one layout."""
    return block.split_over if (block := block_of(param)) else ()


def was_replaced(param: torch.Tensor) -> bool:
    """Whether it is a `DTensor` that has left its module to a block."""
    return param in REPLACED
