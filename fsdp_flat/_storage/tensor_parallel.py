"""Tensor-parallel `DTensor` parameters, which are sharded further over the data-parallel ranks.

A block is the part of a `DTensor` that one tensor-parallel rank has. Wrapping puts a plain parameter
with the block in the `DTensor`'s place, so handles, gradients and optimizers see nothing unusual.
Modules get a `DTensor` again whenever the block is whole.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from .._base import _torch
from .._comm import Group, group_for
from .._comm.topology import Topology
from .._construction import materialize
from .._params.bindings import Bindings
from .._runtime.capture import Capture
from .flat_param import FlatParamHandle, handle_of

_BLOCK = "_tensor_parallel_block"  # an attribute of the parameter that has taken a DTensor's place
_REPLACED = WeakIdKeyDictionary()
_SPLIT: "weakref.WeakKeyDictionary[FlatParamHandle, list[Block]]" = weakref.WeakKeyDictionary()


def _is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # its module is slow to import


def _local(tensor: Any) -> Any:
    with torch.no_grad():
        return tensor.to_local() if _is_dtensor(tensor) else tensor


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

    def dress(self, local: torch.Tensor) -> torch.Tensor:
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


def _block_of(param: torch.Tensor) -> Any:
    return vars(param).get(_BLOCK)


def split_over(param: torch.Tensor) -> tuple[dist.ProcessGroup, ...]:
    """Parameters share a flat parameter only if this is the same, so replicas have one layout."""
    return block.split_over if (block := _block_of(param)) else ()


def was_replaced(param: torch.Tensor) -> bool:
    """Whether it is a `DTensor` that has left its module to a block."""
    return param in _REPLACED


def blocks_of(handle: FlatParamHandle) -> list[Block] | None:
    """One for each original, if the tensor-parallel ranks have different parts of them."""
    return _SPLIT.get(handle)


def split_groups(handle: FlatParamHandle) -> list[Group]:
    """The tensor-parallel groups whose ranks have the other blocks of the handle's parameters."""
    blocks = blocks_of(handle)
    return [group_for(each, handle.topology.device) for each in blocks[0].split_over] if blocks else []


# Wrapping


@contextlib.contextmanager
def localized(
    root: nn.Module, ignored: set[nn.Parameter], data_parallel: Iterable[dist.ProcessGroup]
) -> Iterator[list[dist.ProcessGroup]]:
    """Put blocks in the place of `DTensor`s, for good if wrapping succeeds. Gives their meshes' groups."""
    slots = [
        (module._parameters, key, f"{path}.{key}".lstrip("."), param)
        for path, module in root.named_modules()
        for key, param in module._parameters.items()
        if _is_dtensor(param) and param not in ignored
    ]
    given = list(data_parallel)
    plain = {param: _plain(name, param, given) for _, _, name, param in slots}
    for parameters, key, _, param in slots:
        parameters[key] = plain[param]
    meshes = dict.fromkeys(_block_of(param).mesh for param in plain.values())
    try:
        yield list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))
    finally:
        for parameters, key, _, param in slots:
            if handle_of(plain[param]) is None:
                parameters[key] = param
            else:
                _REPLACED[param] = True


def _plain(name: str, param: Any, data_parallel: list[dist.ProcessGroup]) -> nn.Parameter:
    block = Block.of(param)
    if any(type(each).__name__ not in ("Shard", "Replicate") for each in block.placements):
        raise ValueError(
            f"`{name}` is a DTensor with the placements {block.placements}, but only Shard and Replicate can "
            "be flattened. Pass it in ignored_states."
        )
    others = set(block.mesh.mesh.flatten().tolist()) - {dist.get_rank()}
    if any(others.intersection(dist.get_process_group_ranks(group)) for group in data_parallel):
        raise ValueError(
            f"`{name}` is a DTensor over ranks that would also shard it. Make a 2-D mesh, parallelize the "
            'module over one dimension, and pass the other, as in device_mesh=mesh["dp"].'
        )
    # A meta tensor is initialised whole, as its shape may set its scale, and cut afterwards.
    values = torch.empty(block.shape, dtype=param.dtype, device="meta") if param.is_meta else _local(param)
    plain = nn.Parameter(values.detach(), param.requires_grad)
    vars(plain).update(vars(param))
    contiguous = torch.empty(block.shape, device="meta").stride()
    vars(plain)[_BLOCK] = dataclasses.replace(block, stride=contiguous, began_on_meta=param.is_meta)
    return plain


def spread(
    params: list[nn.Parameter], topology: Topology, groups: list[dist.ProcessGroup], inner: list[Topology]
) -> Topology:
    """Extend a unit over the tensor-parallel ranks, which all take the first one's whole parameters."""
    found = [*(group_for(each, topology.device) for each in groups), *(g for t in inner for g in t.beside)]
    if not found:
        return topology
    topology = dataclasses.replace(topology, beside=tuple(dict.fromkeys(found)))
    uncut = [param for param in params if not split_over(param) or _block_of(param).began_on_meta]
    materialize.synchronize(uncut, [], topology, force=False)
    for param in filter(split_over, uncut):
        param.data = param.data[_block_of(param).slices].clone()
    return topology


def bindings_for(originals: list[nn.Parameter], names: list[str], handle: FlatParamHandle) -> Bindings:
    blocks = [_block_of(param) for param in originals]
    if split_over(originals[0]):
        _SPLIT[handle] = blocks
    return (
        _DressedBindings(originals, names, handle, blocks)
        if any(blocks)
        else Bindings(originals, names, handle)
    )


# Computing


class _DressedBindings(Bindings):
    """Shows blocks as `DTensor`s. To the rest of the package they remain plain tensors."""

    def __init__(
        self, originals: list[nn.Parameter], names: list[str], owner: Any, blocks: list[Any]
    ) -> None:
        super().__init__(originals, names, owner)
        self._blocks: list[Block | None] = blocks
        self._plain: Sequence[torch.Tensor] = ()
        self._versions: list[int] = []

    def show(self, tensors: Sequence[torch.Tensor], to_compute: bool = False) -> None:
        # Backward binds weights too, for checkpoints to compute with.
        with torch.inference_mode(False), torch.enable_grad():
            dressed = [_dressed(*each, to_compute) for each in zip(self._blocks, tensors, strict=True)]
        super().show(dressed, to_compute)
        self._plain, self._versions = tensors, [each._version for each in dressed]

    def rest(self) -> None:
        super().rest()
        self._plain = ()

    def shown_version(self) -> int:
        # A write to a DTensor leaves the version of its block as it is.
        pairs = zip(self.shown or (), self._versions, strict=True)
        return self._plain[0]._version + sum(each._version - version for each, version in pairs)

    def current(self) -> list[torch.Tensor | None]:
        found = super().current()
        for index, plain in enumerate(self._plain):
            if _is_dtensor(dressed := found[index]):
                found[index] = plain if _local(dressed).data_ptr() == plain.data_ptr() else _local(dressed)
                if type(plain) is nn.Parameter and dressed.is_leaf:  # type: ignore[union-attr]
                    _carry(dressed, plain)
        return found


def _dressed(block: Block | None, tensor: torch.Tensor, to_compute: bool) -> torch.Tensor:
    if block is None:
        return tensor
    if to_compute or not tensor.is_leaf:
        return block.dress(tensor)
    param = nn.Parameter(block.dress(tensor.detach()), tensor.requires_grad)  # of a summon
    if tensor.grad is not None and tensor.grad.shape == tensor.shape:
        param.grad = block.dress(tensor.grad.to(tensor.dtype))
    return param


def _carry(dressed: Any, plain: torch.Tensor) -> None:
    """What was done to a summoned `DTensor`, apart from its values."""
    plain.requires_grad_(dressed.requires_grad)
    if dressed.grad is not None or plain.grad is None or plain.grad.shape == plain.shape:
        plain.grad = _local(dressed.grad)


class BlockCapture(Capture):
    """Saves the block of a `DTensor` weight as any other weight is saved: without its memory."""

    def hooks(self) -> _torch.SavedTensorHooks:
        hooks = super().hooks()
        if self._outer is not None:
            return hooks
        self._pack_name = hooks[0].__name__  # the bound method would make a cycle
        return self._pack_block, self._unpack_block

    def _pack_block(self, tensor: torch.Tensor) -> Any:
        is_weight = _is_dtensor(tensor) and self._use_of(_local(tensor)) is not None
        pack = getattr(self, self._pack_name)
        return (pack(_local(tensor)), Block.of(tensor)) if is_weight else (pack(tensor), None)

    def _unpack_block(self, saved: Any) -> torch.Tensor:
        packed, block = saved
        return self._unpack(packed) if block is None else block.dress(self._unpack(packed))
