"""A rank's data file: which values go into it, and their blocks as DCP reads them.

The file begins with a line that has its own name, so that no other file can pass for it. Each block is one
`torch.save`.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import collections
import io
from collections.abc import Hashable
from typing import IO, Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_local_save_plan
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.utils import find_state_dict_object
from torch.utils.serialization import config

from .. import _torch
from ..piece_tensor import PieceTensor
from . import index
from .storage import Storage

#: For each key that a rank could write: which part of the value it has, and the size of that in bytes.
Offer = dict[str, tuple[Hashable, int]]


class Part:
    """The values that one rank writes, under DCP's flat keys."""

    def __init__(self, state: dict[str, Any]) -> None:
        planner = DefaultSavePlanner(flatten_sharded_tensors=False)
        planner.set_up_planner(state)
        self._paths = planner.mappings
        self._tensors = {key: value for key, value in planner.state_dict.items() if torch.is_tensor(value)}
        #: Serialised at once, as the program may change them while a save runs in the background.
        self._objects = {k: serialised(v) for k, v in planner.state_dict.items() if k not in self._tensors}

    def offer(self) -> Offer:
        offer: Offer = {key: (None, len(data)) for key, data in self._objects.items()}
        for key, value in self._tensors.items():
            if isinstance(value, PieceTensor):
                if size := value.local.nbytes:
                    offer[key] = (value.start, size, value.block), size
            elif _torch.is_foreign(value):
                offer[key] = tuple(tuple(item.index.offset or ()) for item in _items({key: value})), 0
            else:
                offer[key] = None, value.nbytes
        return offer

    def restrict(self, keys: set[str]) -> None:
        self._objects = {key: data for key, data in self._objects.items() if key in keys}
        self._tensors = {key: value for key, value in self._tensors.items() if key in keys}

    def copy_tensors(self, spare: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Stop sharing the model's memory. Returns the copies, to be the `spare` of a later save.

        Memory that has been used before is filled several times as fast as new memory.
        """
        copies = {}
        for key, value in self._tensors.items():
            if _torch.is_foreign(value):
                self._tensors[key] = value.detach().clone()
                continue
            local = value.local if isinstance(value, PieceTensor) else value.detach()
            copy = spare.pop(key, None)
            if copy is None or (copy.shape, copy.dtype) != (local.shape, local.dtype):
                with torch.inference_mode(False):
                    copy = torch.empty(local.shape, dtype=local.dtype, device="cpu")
            copies[key] = copy.copy_(local)
            self._tensors[key] = value._like(copy) if isinstance(value, PieceTensor) else copy
        return copies

    def write(self, storage: Storage, name: str) -> Metadata:
        """Write the file, and return its index."""
        written = index.empty()
        written.planner_data = {key: self._paths[key] for key in (*self._objects, *self._tensors)}
        with storage.create(name) as file:
            file.write(first_line(name))
            for key, data in self._objects.items():
                written.state_dict_metadata[key] = BytesStorageMetadata()
                written.storage_data[MetadataIndex(key)] = _StorageInfo(name, file.tell(), len(data))
                file.write(data)
            with _checksums_on():
                for item in _items(self._tensors):
                    about, start = item.tensor_data, file.tell()
                    _save_block(find_state_dict_object(self._tensors, item.index), file)
                    written.storage_data[item.index] = _StorageInfo(name, start, file.tell() - start)
                    value: Any = TensorStorageMetadata(about.properties, about.size, [])
                    value = written.state_dict_metadata.setdefault(item.index.fqn, value)
                    value.chunks.append(about.chunk)
        return written


def share_out(offers: list[Offer]) -> list[set[str]]:
    """The keys that each rank writes. What several ranks have goes to the one that has least to write."""
    holders = collections.defaultdict(list)
    for rank, offer in enumerate(offers):
        for key, (where, _) in offer.items():
            holders[key, where].append(rank)
    shares: list[set[str]] = [set() for _ in offers]
    sizes = [0] * len(offers)
    for (key, _), ranks in holders.items():
        writer = min(ranks, key=sizes.__getitem__)
        shares[writer].add(key)
        sizes[writer] += offers[writer][key][1]
    return shares


def first_line(name: str) -> bytes:
    return f"{name}\n".encode()


def serialised(value: Any) -> bytes:
    stream = io.BytesIO()
    with _checksums_on():
        torch.save(value, stream)
    return stream.getvalue()


def _checksums_on() -> Any:
    """A program can turn them off for all of `torch.save`."""
    return config.patch("save.compute_crc32", True)  # type: ignore[attr-defined]


def _items(tensors: dict[str, Any]) -> list[Any]:
    return create_default_local_save_plan(tensors, is_coordinator=False).items


def _save_block(block: torch.Tensor, file: IO[bytes]) -> None:
    block = block.detach().cpu()
    if block.untyped_storage().nbytes() != block.nbytes:  # all of the storage would be saved
        block = block.clone()
    try:
        torch.save(block, file)
    except RuntimeError as error:
        # After a failed write `torch.save` tries to close its archive, and reports only that.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
