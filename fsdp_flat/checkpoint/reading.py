"""Reads a DCP checkpoint's values, one block at a time, and refuses those that are damaged.

DCP writes each block with `torch.save`, as a zip archive. `torch.load` ignores the archive's checksums,
and for a small tensor spends nearly all its time on a description that many blocks share.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import contextlib
import functools
import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.utils import find_state_dict_object

#: What precedes a zip member's bytes. It ends in the lengths of two more fields.
_MEMBER_HEADER = struct.Struct("<26xHH")
_DAMAGED = "its checksum is wrong, so the file is damaged. Restore it from a copy."


def read(folder: Path, index: Metadata, targets: dict[str, Any]) -> dict[str, Any]:
    """Fill the tensors in `targets`, keyed as the index is, and replace the rest. No other rank is needed."""
    values = dict(targets)
    layouts: dict[bytes, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda name: stack.enter_context((folder / name).open("rb")))
        for item in create_default_local_load_plan(targets, index).items:
            key, place = item.dest_index.fqn, index.storage_data[item.storage_index]
            try:
                file = opened(place.relative_path)
                file.seek(place.offset)
                block = io.BytesIO(file.read(place.length))
                if item.type is LoadItemType.BYTE_IO:
                    values[key] = _object(block)
                elif all(item.lengths):
                    target = find_state_dict_object(targets, item.dest_index)
                    _window(target, item.dest_offsets, item.lengths).copy_(
                        _window(_tensor(block, layouts), item.storage_offsets, item.lengths)
                    )
                del block  # or two would be held while the next is read
            except Exception as error:  # not a FileNotFoundError, which would mean "start afresh"
                raise RuntimeError(
                    f"Cannot read the checkpoint's `{key}` from {folder / place.relative_path}: {error}"
                ) from error
    return values


def _object(block: io.BytesIO) -> Any:
    if zipfile.ZipFile(block).testzip():
        raise ValueError(_DAMAGED)
    return _load(block, "cpu")


def _tensor(block: io.BytesIO, layouts: dict[bytes, torch.Tensor]) -> torch.Tensor:
    """A view of the block's bytes. `layouts` keeps a meta tensor for each description met so far."""
    members = {each.filename.partition("/")[2]: each for each in zipfile.ZipFile(block).infolist()}
    description = bytes(_checked(block, members["data.pkl"]))
    if description not in layouts:
        if _checked(block, members["byteorder"]) != sys.byteorder.encode():
            raise ValueError("it has another byte order. Load it with torch.distributed.checkpoint.")
        layouts[description] = _load(block, "meta")
    like = layouts[description]
    flat = torch.frombuffer(_checked(block, members["data/0"]), dtype=like.dtype)
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


def _checked(block: io.BytesIO, member: zipfile.ZipInfo) -> memoryview:
    """A member's bytes, with no copy. `torch.save` does not compress."""
    whole = block.getbuffer()
    start = member.header_offset + _MEMBER_HEADER.size
    start += sum(_MEMBER_HEADER.unpack_from(whole, member.header_offset))
    data = whole[start : start + member.file_size]
    if zlib.crc32(data) != member.CRC:
        raise ValueError(_DAMAGED)
    return data


def _load(block: io.BytesIO, device: str) -> Any:
    block.seek(0)
    return torch.load(block, map_location=device, weights_only=True, mmap=False)


def _window(tensor: torch.Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    if tensor.shape == lengths:
        return tensor
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, lengths, strict=True))]
