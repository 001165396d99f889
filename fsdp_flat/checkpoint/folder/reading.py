"""Reads a DCP checkpoint's values, one block at a time, and refuses those that are damaged.

DCP writes each block with `torch.save`, as a zip archive. `torch.load` ignores the archive's checksums,
and for a small tensor spends nearly all its time on a description that many blocks share.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import contextlib
import io
import math
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.utils import find_state_dict_object

from .commit import Folder
from .contents import HEADER, VERSION
from .index import Index
from .storage import Storage, storage_at
from .writing import first_line

#: What precedes a zip member's bytes. It ends in the lengths of two more fields.
_MEMBER_HEADER = struct.Struct("<26xHH")
_DAMAGED = "its checksum is wrong, so the file is damaged. Restore it from a copy."
_MISSING = (
    "the file is missing. If another job has replaced this save, load again, or have that job save with "
    "keep=2. Otherwise the ranks do not share the folder, or it was copied or emptied in part. To start "
    "afresh, remove `.metadata` too."
)


class Reader(contextlib.ExitStack):
    """Reads one save, with no other rank. Its files stay open, and so readable, until the `with` ends."""

    def __init__(self, storage: Storage, index: Index) -> None:
        super().__init__()
        self.storage, self.index = storage, index
        self._files: dict[str, IO[bytes]] = {}
        self._layouts: dict[bytes, torch.Tensor] = {}

    @property
    def metadata(self) -> Any:
        return self.index.metadata

    def header(self) -> dict[str, Any]:
        version, header = self.read({HEADER: None})[HEADER]
        if version != VERSION:
            raise ValueError(
                f"The checkpoint in {self.storage.path()} has format {version}. Upgrade fsdp_flat to read it."
            )
        return header

    def read(self, targets: dict[str, Any], progress: Callable[[int], object] = int) -> dict[str, Any]:
        """Fill the tensors in `targets`, keyed as the index is, and replace the rest."""
        values = dict(targets)
        items = create_default_local_load_plan(targets, self.metadata).items
        for item in sorted(items, key=lambda item: self.position(item.storage_index)):
            with self._blamed(item.storage_index):
                if item.type is LoadItemType.BYTE_IO:
                    values[item.dest_index.fqn] = _object(self._block(item.storage_index))
                elif all(item.lengths):
                    target = find_state_dict_object(targets, item.dest_index)
                    _window(target, item.dest_offsets, item.lengths).copy_(
                        _window(self._tensor(item.storage_index), item.storage_offsets, item.lengths)
                    )
                    progress(math.prod(item.lengths) * target.itemsize)
        return values

    def verify(self, block: MetadataIndex) -> None:
        """Compare a block with its checksums."""
        with self._blamed(block):
            _check_archive(self._block(block))

    def position(self, block: MetadataIndex) -> tuple[str, int]:
        """Blocks are best read in this order, as a URL's file reads ahead."""
        place = self.metadata.storage_data[block]
        return place.relative_path, place.offset

    @contextlib.contextmanager
    def _blamed(self, block: MetadataIndex) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # not a FileNotFoundError, which would mean "start afresh"
            path = self.storage.path(self.position(block)[0])
            reason = _MISSING if isinstance(error, FileNotFoundError) else error
            raise RuntimeError(f"Cannot read the checkpoint's `{block.fqn}` from {path}: {reason}") from error

    def _tensor(self, block: MetadataIndex) -> torch.Tensor:
        tensor = _tensor(self._block(block), self._layouts)
        if tensor.dtype != self.metadata.state_dict_metadata[block.fqn].properties.dtype:
            raise ValueError("the index gives it another dtype, so the index is damaged.")
        return tensor

    def _block(self, block: MetadataIndex) -> io.BytesIO:
        place = self.metadata.storage_data[block]
        name = place.relative_path
        if name not in self._files:
            file = self.enter_context(self.storage.open(name))
            if self.index.has_checksum and file.read(len(first_line(name))) != first_line(name):
                raise ValueError("it is damaged, or is another file under this name. Restore it from a copy.")
            self._files[name] = file
        self._files[name].seek(place.offset)
        data = self._files[name].read(place.length)
        if len(data) < place.length:
            raise ValueError("it is cut short, so the file is damaged. Restore it from a copy.")
        return io.BytesIO(data)


def open_checkpoint(location: str, earlier: int) -> Reader:
    """For a process without ranks."""
    folder = Folder(storage_at(location))
    if (save := folder.choose(earlier)) is None:
        folder.check_untouched()
        folder.raise_not_found()
    return Reader(folder.storage, folder.index_of(save))


def _check_archive(block: io.BytesIO) -> None:
    if zipfile.ZipFile(block).testzip():
        raise ValueError(_DAMAGED)


def _object(block: io.BytesIO) -> Any:
    _check_archive(block)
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
