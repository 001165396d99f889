"""The index of a save: DCP's `Metadata`, which says what the values are and where their blocks lie.

Its file is a pickle, as DCP wants. Then comes a line with the save's name and a checksum, which DCP
never reaches. Versions up to 0.3.0 wrote no such line.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import collections
import functools
import hashlib
import io
import math
import pickle
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta, TensorStorageMetadata

from .contents import HEADER

_LAST_LINE = re.compile(rb"fsdp_flat (\S+) ([0-9a-f]{64})")
_OLD_NAME = re.compile(r"shards-\d+-[0-9a-f]{32}")
_ALLOWED = {
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class Index:
    """The bytes of an index file, checked. `path` is for messages."""

    def __init__(self, data: bytes, path: str) -> None:
        self.data, self.path = data, path
        line = _LAST_LINE.fullmatch(data, data.rfind(b"\n") + 1)
        #: False for the index of an earlier version.
        self.has_checksum = line is not None
        if line and hashlib.sha256(memoryview(data)[:-64]).hexdigest().encode() != line[2]:
            raise self._damaged("its checksum is wrong")
        #: The name of the subfolder that has the data.
        self.save = line[1].decode() if line else self._checked_without_checksum()

    @functools.cached_property
    def metadata(self) -> Metadata:
        try:
            return _Unpickler(io.BytesIO(self.data)).load()
        except Exception as error:
            raise self._damaged(error) from error

    def _checked_without_checksum(self) -> str:
        """An old index can only be compared with itself. Returns the save's name."""
        metadata = self.metadata
        try:
            if HEADER not in metadata.state_dict_metadata:
                raise ValueError("it has no version mark")
            (save,) = {place.relative_path.partition("/")[0] for place in metadata.storage_data.values()}
            if not _OLD_NAME.fullmatch(save):
                raise ValueError("its checksum is missing")
            _check_blocks(metadata)
            _check_places(metadata)
        except Exception as error:
            raise self._damaged(error) from error
        return save

    def _damaged(self, reason: object) -> ValueError:
        return ValueError(f"{self.path} is damaged, or was not written by save_checkpoint: {reason}.")


def encode(metadata: Metadata, save: str) -> bytes:
    data = pickle.dumps(metadata) + f"\nfsdp_flat {save} ".encode()
    return data + hashlib.sha256(data).hexdigest().encode()


def empty() -> Metadata:
    return Metadata({}, {}, {}, StorageMeta(), CURRENT_DCP_VERSION)


def merge(parts: Iterable[Metadata]) -> Metadata:
    """The index of a whole save, from those of the ranks' files. It takes over their objects."""
    whole = empty()
    for part in parts:
        whole.planner_data.update(part.planner_data)
        whole.storage_data.update(part.storage_data)
        for key, value in part.state_dict_metadata.items():
            known: Any = whole.state_dict_metadata.setdefault(key, value)
            if known is not value:
                assert isinstance(value, TensorStorageMetadata)  # anything else has one writer
                if (known.size, known.properties.dtype) != (value.size, value.properties.dtype):
                    raise ValueError(f"the ranks disagree on the shape or dtype of `{key}`")
                known.chunks += value.chunks
    _check_blocks(whole)
    return whole


def _check_blocks(metadata: Metadata) -> None:
    """Each tensor's blocks add up to it, and each block has a place in a file."""
    for key, value in metadata.state_dict_metadata.items():
        if isinstance(value, TensorStorageMetadata):
            stored = all(MetadataIndex(key, each.offsets) in metadata.storage_data for each in value.chunks)
            if not stored or sum(math.prod(each.sizes) for each in value.chunks) != math.prod(value.size):
                raise ValueError(f"the blocks of `{key}` do not make up the tensor")


def _check_places(metadata: Metadata) -> None:
    """Each key is its path, and the blocks of each file lie end to end."""
    if [".".join(map(str, metadata.planner_data[key])) for key in metadata.state_dict_metadata] != [
        *metadata.state_dict_metadata
    ]:
        raise ValueError("its keys and their paths differ")
    ends: dict[str, int] = collections.defaultdict(int)
    for place in sorted(metadata.storage_data.values(), key=lambda place: place.offset):
        if place.offset != ends[place.relative_path]:
            raise ValueError(f"the blocks of {place.relative_path} overlap or leave a gap")
        ends[place.relative_path] += place.length


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(
                f"it refers to {module}.{name}, and no code is run from a checkpoint"
            )
        return super().find_class(module, name)
