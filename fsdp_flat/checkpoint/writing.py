"""Writes a DCP checkpoint's data, and works out its index.

`dcp.save` would do the same, but spends most of a small model's time on pickling plans, and gives the disk
nothing to do until a file is complete. Importing this module imports DCP, which is slow.
"""

import collections
import functools
import math
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, filesystem, metadata
from torch.utils.serialization import config

from ..comm import Group
from ..outcomes import together
from . import _torch

#: A value's key and path, and for a tensor its dtype and shape, and the offsets and sizes of one block.
_Block = tuple[Any, ...]
_BLOCK_COST = 2**15  # a block takes as long to write as this many more elements
_FLUSH_BYTES = 2**23
_FILE = "__{}_0.distcp"


@config.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
def write(path: Path, state: dict[str, Any], group: Group) -> metadata.Metadata | None:
    """Write a file for each rank into `path`. All ranks must call it, and the first gets the index."""
    planner = DefaultSavePlanner()
    with together([group], "listed what save_checkpoint() writes"):
        planner.set_up_planner(state)
        items = planner.create_local_plan().items
    blocks = _gather(group, [_describe(item, planner.mappings[item.index.fqn]) for item in items])
    mine: list[Any] = [None]
    dist.scatter_object_list(mine, _deal(blocks) or None, group=group.process_group, group_src=0)
    with together([group], "wrote its file for save_checkpoint()"):
        try:
            with (path / _FILE.format(group.rank)).open("wb") as file:
                extents = {at: _append(file, planner, items[at]) for at in mine[0]}
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            raise RuntimeError(
                f"Cannot write {path} on rank {dist.get_rank()}: {error!r}. Any earlier checkpoint is whole."
            ) from error
    written = _gather(group, extents)
    with together([group], "made the index for save_checkpoint()"):
        return _index(path.name, blocks, written) if group.rank == 0 else None


def _describe(item: Any, path: tuple[Any, ...]) -> _Block:
    if (data := item.tensor_data) is None:
        return item.index.fqn, path, None, (), (), ()
    shapes = data.size, data.chunk.offsets, data.chunk.sizes
    return item.index.fqn, path, data.properties.dtype, *map(tuple, shapes)


def _gather(group: Group, value: Any) -> list[Any]:
    """Every rank's value on the first, and none on the others."""
    values = [] if group.rank else [value] * group.size
    dist.gather_object(value, values or None, group=group.process_group, group_dst=0)
    return values


def _deal(blocks: list[list[_Block]]) -> list[list[int]]:
    """Which of its blocks each rank writes. Of those that have one, it is the rank with the least so far."""
    holders = collections.defaultdict(list)
    for rank, listed in enumerate(blocks):
        for at, block in enumerate(listed):
            holders[block].append((rank, at))
    dealt: list[list[int]] = [[] for _ in blocks]
    loads = [0] * len(blocks)
    for block, places in holders.items():
        rank, at = min(places, key=lambda place: loads[place[0]])
        loads[rank] += math.prod(block[-1]) + _BLOCK_COST
        dealt[rank].append(at)
    return dealt


def _append(file: BinaryIO, planner: DefaultSavePlanner, item: Any) -> tuple[int, int]:
    """Returns the block's offset and length."""
    value = planner.lookup_object(item.index)
    if item.tensor_data is not None:
        value = value.detach().cpu()
        value = value if value.nbytes == value.untyped_storage().nbytes() else value.clone()
    start = file.tell()
    torch.save(value, file)
    end = file.tell()
    begin, stop = (edge - edge % _FLUSH_BYTES for edge in (start, end))
    if begin < stop and sys.platform == "linux":  # starts to write to the disk, and does not wait
        os.posix_fadvise(file.fileno(), begin, stop - begin, os.POSIX_FADV_DONTNEED)
    return start, end - start


def _index(folder: str, blocks: list[list[_Block]], written: list[dict[int, Any]]) -> metadata.Metadata:
    index = metadata.Metadata({}, {}, {}, metadata.StorageMeta(), filesystem.CURRENT_DCP_VERSION)
    values: dict[str, Any] = index.state_dict_metadata
    storage_info = _torch.storage_info()
    # Equal parts are one object, which is pickled once.
    size, properties = functools.cache(torch.Size), functools.cache(metadata.TensorProperties)
    chunk = functools.cache(lambda *parts: metadata.ChunkStorageMetadata(*map(size, parts)))
    for rank, (listed, extents) in enumerate(zip(blocks, written, strict=True)):
        file = f"{folder}/{_FILE.format(rank)}"
        for at, extent in extents.items():
            key, index.planner_data[key], dtype, shape, offsets, sizes = listed[at]
            if dtype is None:
                values[key], place = metadata.BytesStorageMetadata(), metadata.MetadataIndex(key)
            else:
                new = metadata.TensorStorageMetadata(properties(dtype), size(shape), [])
                place = metadata.MetadataIndex(key, offsets, len(values.setdefault(key, new).chunks))
                values[key].chunks.append(chunk(offsets, sizes))
            index.storage_data[place] = storage_info(file, *extent)
    for key, value in values.items():
        if hasattr(value, "size") and sum(each.sizes.numel() for each in value.chunks) != value.size.numel():
            raise ValueError(f"The ranks' parts of `{key}` do not add up to its shape, so nothing was saved.")
    return index
