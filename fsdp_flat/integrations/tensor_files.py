"""Fills a sharded model from safetensors files, of which each rank reads only its own bytes.

The safetensors library slices along axes, or maps a whole file. A piece is a flat range.
"""

import collections
import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from .plain_view import PlainView

_CHUNK = 1 << 22  # elements read at a time, which bounds the memory of a load
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class Source(Protocol):
    """A saved tensor, of which a part can be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def chunks(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Elements `start` to `stop` of the flattened tensor, in order."""


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def chunks(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            for at in range(start, stop, _CHUNK):
                data = bytearray(min(_CHUNK, stop - at) * self.dtype.itemsize)
                if file.readinto(data) != len(data):
                    raise OSError(f"{self.path} was cut short while it was being read.")
                yield torch.frombuffer(data, dtype=self.dtype)

    def whole(self) -> torch.Tensor:
        return torch.cat(list(self.chunks(0, math.prod(self.shape)))).view(self.shape)


def read_headers(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors file, or if there is none, of the files that its index lists."""
    index = path.with_name(f"{path.name}.index.json")
    if path.is_file():
        return _read_header(path)
    if not index.is_file():
        raise FileNotFoundError(f"{path.parent} holds neither {path.name} nor {index.name}.")
    files = sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
    return {key: stored for file in files for key, stored in _read_header(path.parent / file).items()}


def _read_header(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > size:
            raise ValueError(f"{path} is cut short, or is not a safetensors file. Save or fetch it again.")
        header = json.loads(file.read(data_start - 8))
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"`{key}` in {path} is {entry['dtype']}. Quantized weights cannot be sharded.")
        dtype, shape, (begin, end) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
        if data_start + end > size or end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{path} does not hold all bytes of `{key}`. Save or fetch it again.")
        tensors[key] = Stored(path, data_start + begin, dtype, shape)
    return tensors


def tied_names(state: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The keys of a state dict that was made with `keep_vars`, grouped by tensor."""
    groups = collections.defaultdict(list)
    for name, tensor in state.items():
        groups[id(tensor)].append(name)
    return list(groups.values())


def same_values(one: Source, other: Source, start: int, stop: int) -> bool:
    return all(map(torch.equal, one.chunks(start, stop), other.chunks(start, stop)))


def check_fit(
    state: Mapping[str, torch.Tensor], sources: Mapping[str, Source], optional: Collection[str] = ()
) -> None:
    """Refuse sources that lack a tensor of the state dict, or have it in another shape."""
    missing = [
        names[0] for names in tied_names(state) if not any(n in sources or n in optional for n in names)
    ]
    if missing:
        raise ValueError(
            f"The checkpoint lacks {len(missing)} of the model's tensors, such as `{missing[0]}`. It may be "
            "another model's. To load the rest, as for a new head, pass strict=False."
        )
    for name in sorted(state.keys() & sources.keys()):
        if state[name].shape != sources[name].shape:
            raise ValueError(
                f"`{name}` has shape {sources[name].shape} in the checkpoint and {tuple(state[name].shape)} "
                "in the model. Build the model from the checkpoint's config."
            )


def load_pieces(view: PlainView, sources: Mapping[str, Source], optional: Collection[str] = ()) -> None:
    """Copy each rank's pieces, and all that is not sharded, from the sources of the same names.

    All ranks must call it. If any finds that the sources do not fit, all raise and none has written.
    """
    with view.together("checked the files"):
        copies = list(_plan(view, sources, optional))
    with view.together("read the files"), torch.no_grad():
        for target, source, start in copies:
            staged, at = target.contiguous(), 0
            for chunk in source.chunks(start, start + target.numel()):
                staged.view(-1)[at : at + len(chunk)] = chunk
                at += len(chunk)
            target.copy_(staged)


def load_file(model: nn.Module, path: Path) -> None:
    """Load a state dict under the model's own keys. All ranks must call it."""
    with PlainView(model, "a checkpoint") as view:
        with view.together("read the headers"):
            sources = read_headers(path)
        load_pieces(view, sources)


def _plan(
    view: PlainView, sources: Mapping[str, Source], optional: Collection[str]
) -> Iterator[tuple[torch.Tensor, Source, int]]:
    """Each tensor to fill, its source, and the element of that at which it starts."""
    state, sharded = view.module.state_dict(keep_vars=True), view.sharded_names()
    check_fit(state, sources, optional)
    for names in tied_names(state):
        target, start = state[names[0]], 0
        if names[0] in sharded:
            handle, index = sharded[names[0]]
            target, start = view.pieces[handle][index], handle.cut.own.pieces[index].start
        found = [name for name in names if name in sources]
        if not found or not target.numel():
            continue
        if target.is_meta:
            raise ValueError(
                f"`{found[0]}` is on the meta device, so it has no memory to load into. Give its module "
                "some with to_empty, or start the model with shard_pretrained."
            )
        for name in found[1:]:
            if not same_values(sources[found[0]], sources[name], start, start + target.numel()):
                raise ValueError(
                    f"`{found[0]}` and `{name}` are tied in the model but differ in the checkpoint. Untie "
                    "them before wrapping."
                )
        yield target, sources[found[0]], start
