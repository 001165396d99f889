"""The files of `save_checkpoint`: a DCP checkpoint that is replaced in one step, and read safely.

    folder/.metadata                          DCP's index. Replacing it is what commits a save.
    folder/shards-<rank>-<random>/*.distcp    The data that it points to, one file for each rank.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import contextlib
import dataclasses
import io
import os
import pickle
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, FileSystem
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.utils.serialization import config

from .._comm import Group

#: The key whose presence marks a checkpoint as written by `save_checkpoint`.
HEADER = "fsdp_flat"
_BUFFER_BYTES, _FLUSH_BYTES = 2**18, 2**23
_INDEX = ".metadata"
_SHARDS = re.compile(r"shards-(\d+)-[0-9a-f]{32}")
_WRITTEN = re.compile(r"__\d+_\d+\.distcp|\.metadata\.tmp")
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


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(
                f"it refers to {module}.{name}, and no code is run from a checkpoint"
            )
        return super().find_class(module, name)


class _EagerFile(io.FileIO):
    """Has the disk write while the rest is serialised, where it would idle until the final `fsync`."""

    _flushed = 0

    def write(self, data: Any) -> int:
        written = super().write(data)
        if sys.platform == "linux" and (waiting := self.tell() - self._flushed) >= _FLUSH_BYTES:
            os.posix_fadvise(self.fileno(), self._flushed, waiting, os.POSIX_FADV_DONTNEED)  # does not wait
            self._flushed += waiting
        return written


class _EagerFileSystem(FileSystem):
    def create_stream(self, path: Any, mode: str) -> Any:
        return io.BufferedWriter(_EagerFile(path, mode), _BUFFER_BYTES)


class _Writer(dcp.FileSystemWriter):
    """Writes the data to a subfolder, and keeps the index for `commit`, as the folder above needs it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.fs = _EagerFileSystem()
        self.index: Metadata | None = None

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        name = Path(self.path).name
        places = {
            each.index: dataclasses.replace(
                each.storage_data, relative_path=f"{name}/{each.storage_data.relative_path}"
            )
            for of_rank in results
            for each in of_rank
        }
        self.index = dataclasses.replace(
            metadata, storage_data=places, storage_meta=StorageMeta(), version=CURRENT_DCP_VERSION
        )


def read_index(folder: Path) -> Metadata:
    """The index of the checkpoint that `save_checkpoint` last completed in `folder`."""
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"There is no complete checkpoint in {folder}.")
    data = (folder / _INDEX).read_bytes()
    try:
        index = _IndexUnpickler(io.BytesIO(data)).load()
        if HEADER not in index.state_dict_metadata:
            raise ValueError("it has no version mark")
    except Exception as error:
        raise ValueError(
            f"{folder / _INDEX} is damaged, or was not written by save_checkpoint: {error}."
        ) from error
    return index


def begin(folder: Path, shared: bool) -> str:
    """On the first rank: make the subfolder for a new save, and return its name."""
    if (folder / _INDEX).exists():
        try:
            read_index(folder)
        except ValueError as error:
            raise FileExistsError(f"{error} It is left as it is. Save to another folder.") from None
    name = f"shards-{dist.get_rank()}-{uuid.uuid4().hex}"
    (folder / name).mkdir(parents=True)
    # Looked for only now, so that of two stages that begin at once, at least one sees the other.
    if shared and (others := {rank for _, rank in _saves(folder)} - {dist.get_rank()}):
        (folder / name).rmdir()
        raise FileExistsError(
            f"{folder} holds the checkpoint of the model on rank {min(others)}. Give each stage its own "
            "folder."
        )
    return name


def write(path: Path, state: dict[str, Any], group: Group) -> Metadata | None:
    """All ranks of the group must call it. The first gets the index."""
    writer = _Writer(path)
    try:
        # Under NCCL the plans travel on the current device. On the CPU this does nothing.
        device = torch.accelerator.device_index(group.device.index)
        with device, config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            dcp.save(state, storage_writer=writer, process_group=group.process_group)
    except dcp.CheckpointException as error:  # which `except Exception` would miss
        rank, (cause, _) = min(error.failures.items())
        raise RuntimeError(
            f"Cannot write {path} on rank {rank}: {cause!r}. Any earlier checkpoint is whole."
        ) from error
    return writer.index


def commit(folder: Path, name: str, index: Metadata) -> None:
    """On the first rank: make the save in subfolder `name` the checkpoint, and remove earlier ones."""
    for path in {place.relative_path for place in index.storage_data.values()}:
        if not (folder / path).is_file():
            raise FileNotFoundError(
                f"{folder / path} was written elsewhere. All ranks must share the folder."
            )
    staged = folder / name / f"{_INDEX}.tmp"
    with staged.open("wb") as file:
        pickle.dump(index, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(folder / name)
    _sync(folder)  # the data must outlast a power cut before the index points to it
    staged.replace(folder / _INDEX)
    _sync(folder)
    for path, _ in _saves(folder):
        if path.name != name:
            discard(path)


def discard(path: Path) -> None:
    """Remove what a save wrote to its subfolder. Anything else stays, and the subfolder with it."""
    with contextlib.suppress(OSError):
        for file in list(path.iterdir()):
            if _WRITTEN.fullmatch(file.name):
                file.unlink()
        path.rmdir()


def _saves(folder: Path) -> Iterator[tuple[Path, int]]:
    for path in list(folder.iterdir()):
        if (match := _SHARDS.fullmatch(path.name)) and not path.is_symlink():
            yield path, int(match[1])


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
