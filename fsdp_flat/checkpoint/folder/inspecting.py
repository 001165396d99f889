"""`python -m fsdp_flat inspect`: what a folder holds, and whether it is as it was saved."""

import collections
import math
import reprlib
from typing import Any

from .commit import Folder, Save
from .reading import Reader
from .storage import storage_at


def inspect(run: str, *, keys: bool = False) -> bool:
    """Print each checkpoint in the folder, and read all of it. Returns whether all are whole."""
    folder, all_whole = Folder(storage_at(run)), True
    checkpoints = folder.checkpoints()
    if not checkpoints:
        folder.check_untouched()
        folder.raise_not_found()
    for earlier, save in enumerate(checkpoints):
        print(f"{folder.storage.path(save.name)} ({f'earlier={earlier}' if earlier else 'latest'})")
        try:
            _show(folder, save, keys)
        except (RuntimeError, ValueError) as error:
            if folder.is_replaced(save):
                _row("removed", "by a later save, so it is not checked")
            else:
                _row("DAMAGED", error)
                all_whole = False
    for save in folder.unfinished():
        print(f"{folder.storage.path(save.name)} (unfinished: running, or left for the next save to remove)")
    return all_whole


def _show(folder: Folder, save: Save, keys: bool) -> None:
    with Reader(folder.storage, folder.index_of(save)) as reader:
        header, saved = reader.header(), reader.metadata.state_dict_metadata
        _row("ranks", header["ranks"])
        for title, start in ("model", "model."), ("optimizer", "optimizer.state."):
            tensors = {k: v for k, v in saved.items() if k.startswith(start) and hasattr(v, "size")}
            _row(title, _summary(list(tensors.values())))
            for key, each in tensors.items() if keys else ():
                print(f"    {key.removeprefix(start)}  {tuple(each.size)}  {_dtype(each)}")
        (own,) = reader.read({"ranks.0": None})["ranks.0"]
        _row("extra", " ".join(reprlib.repr(own["extra"]).split()))
        blocks = sorted(reader.metadata.storage_data, key=reader.position)
        for block in blocks:
            reader.verify(block)
        note = "" if reader.index.has_checksum else ", but the index is of a version that gave it none"
        _row("checksums", f"right for all {len(blocks):,} blocks{note}")


def _summary(tensors: list[Any]) -> str:
    counts: dict[str, int] = collections.Counter()
    for each in tensors:
        counts[_dtype(each)] += math.prod(each.size)
    size = sum(math.prod(each.size) * each.properties.dtype.itemsize for each in tensors)
    elements = ", ".join(f"{count:,} {dtype}" for dtype, count in counts.items())
    return f"{len(tensors):,} tensors, {size / 1e6:,.1f} MB: {elements}" if tensors else "no tensors"


def _dtype(saved: Any) -> str:
    return str(saved.properties.dtype).removeprefix("torch.")


def _row(title: str, text: object) -> None:
    print(f"  {title:<11}{text}", flush=True)
