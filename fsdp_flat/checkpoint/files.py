"""The files of `save_checkpoint`: a DCP checkpoint that is replaced in one step, and read safely.

    folder/.metadata                          DCP's index. Replacing it is what commits a save.
    folder/shards-<rank>-<random>/*.distcp    The data that it points to, one file for each rank.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import contextlib
import io
import os
import pickle
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata

#: The key whose presence marks a checkpoint as written by `save_checkpoint`.
HEADER = "fsdp_flat"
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
