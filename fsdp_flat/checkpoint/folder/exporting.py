"""`python -m fsdp_flat export`: a checkpoint's weights as the safetensors files of `save_pretrained`."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from .reading import Reader, open_checkpoint

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"


def export(
    run: str,
    out: Path,
    *,
    earlier: int = 0,
    prefix: str = "",
    dtype: torch.dtype | None = None,
    file_bytes: int = 5 * 10**9,
    config: Path | None = None,
) -> str:
    """Write the files, all or none, one at a time in memory. Returns what to tell the user."""
    if taken := sorted(out.glob("model*.safetensors*")):
        raise FileExistsError(f"{taken[0]} exists, and is left as it is. Export to another folder.")
    with open_checkpoint(run, earlier) as reader:
        recorded = (not prefix and reader.header().get("pretrained")) or {"files": {}, "tied": []}
        # A config of the user's own may not tie what the model did.
        weights, others = _weights(reader, prefix, [] if config else recorded["tied"], dtype)
        texts = recorded["files"] | _given_configs(config)
        is_given = config and out.resolve() in (config.resolve(), config.resolve().parent)
        if not is_given and (taken := [out / file for file in texts if (out / file).exists()]):
            raise FileExistsError(
                f"{taken[0]} exists, and is left as it is. Remove it, or pass --config {out}."
            )
        adapted = next((name for name in weights if ".base_layer." in name), None)
        if adapted and (_CONFIG in texts or (out / _CONFIG).exists()):
            raise ValueError(
                f"The model has PEFT adapters, so from_pretrained would not know `{adapted}`, and would give "
                "that layer random weights. Load the checkpoint into the model, and call save_pretrained."
            )
        if _CONFIG in texts:
            texts[_CONFIG] = _with_dtype(texts[_CONFIG], weights)
        files = _split(weights, file_bytes)
        if len(files) > 1:
            places = {name: file for file, names in files.items() for name in names}
            index = {"metadata": {"total_size": _bytes(weights)}, "weight_map": places}
            texts[f"{_WEIGHTS}.index.json"] = json.dumps(index, indent=2)
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as staging:
            with tqdm(total=_bytes(weights), unit="B", unit_scale=True, desc="Exporting") as bar:
                for file, names in files.items():
                    _write(reader, {name: weights[name] for name in names}, Path(staging, file), bar)
            for file, text in texts.items():
                Path(staging, file).write_text(text, encoding="utf-8")
            for file in *files, *texts:
                os.replace(Path(staging, file), out / file)
    lines = [f"Wrote {len(weights)} tensors to {len(files)} safetensors file(s) in {out}."]
    if others:
        lines.append(f"Left out {len(others)} value(s) that are not tensors, such as `{others[0]}`.")
    if adapted:
        lines.append(
            f"With PEFT's names, such as `{adapted}`, it is for load_state_dict, not from_pretrained."
        )
    elif not (out / _CONFIG).exists():
        lines.append(f"from_pretrained also needs a {_CONFIG} there, and the checkpoint has none to give.")
    return "\n".join(lines)


#: By its name in the output: a tensor's key in the checkpoint, and a meta tensor like the one to write.
Weights = dict[str, tuple[str, torch.Tensor]]


def _weights(
    reader: Reader, prefix: str, tied: list[str], dtype: torch.dtype | None
) -> tuple[Weights, list[str]]:
    """The tensors to write, and the names of the model's other values."""
    weights, others, start = {}, [], f"model.{prefix.rstrip('.')}." if prefix else "model."
    for key, saved in reader.metadata.state_dict_metadata.items():
        name = key.removeprefix(start)
        if not key.startswith(start) or name in tied:
            continue
        if hasattr(saved, "size"):
            kind = dtype if dtype and saved.properties.dtype.is_floating_point else saved.properties.dtype
            weights[name] = key, torch.empty(saved.size, dtype=kind, device="meta")
        else:
            others.append(name)
    if not weights:
        raise ValueError(
            f"The model has no tensor whose name begins with `{prefix}`. `inspect --keys` lists them."
        )
    return weights, others


def _given_configs(config: Path | None) -> dict[str, str]:
    if config is None:
        return {}
    path = config / _CONFIG if config.is_dir() else config
    try:
        if not isinstance(json.loads(text := path.read_text(encoding="utf-8")), dict):
            raise ValueError("it holds no object")
    except ValueError as error:
        raise ValueError(f"{path} is not a config in JSON: {error}") from None
    generation = path.with_name("generation_config.json")
    return {_CONFIG: text} | ({generation.name: generation.read_text("utf-8")} if generation.exists() else {})


def _with_dtype(config: str, weights: Weights) -> str:
    """`from_pretrained` casts the weights to the config's dtype, so that must hold all of them exactly."""
    values = json.loads(config)
    if floats := {like.dtype for _, like in weights.values() if like.is_floating_point()}:
        values.pop("torch_dtype", None)  # its older name
        wide = torch.float64 if torch.float64 in floats else torch.float32
        values["dtype"] = str(wide if len(floats) > 1 else floats.pop()).removeprefix("torch.")
    return json.dumps(values, indent=2)


def _split(weights: Weights, file_bytes: int) -> dict[str, list[str]]:
    """The names in each file. A tensor that is larger than `file_bytes` has a file to itself."""
    files: list[list[str]] = []
    size = math.inf
    for name, (_, like) in weights.items():
        if size + like.nbytes > file_bytes:
            files.append([])
            size = 0
        files[-1].append(name)
        size += like.nbytes
    if len(files) == 1:
        return {_WEIGHTS: files[0]}
    return {f"model-{at:05}-of-{len(files):05}.safetensors": names for at, names in enumerate(files, 1)}


def _write(reader: Reader, weights: Weights, path: Path, bar: Any) -> None:
    tensors = {key: torch.empty_like(like, device="cpu") for key, like in weights.values()}
    reader.read(tensors, progress=bar.update)
    try:
        save_file({name: tensors[key] for name, (key, _) in weights.items()}, path, {"format": "pt"})
    except Exception as error:  # its own class, also for a full disk
        raise OSError(f"Cannot write {path.name}: {error}") from error


def _bytes(weights: Weights) -> int:
    return sum(like.nbytes for _, like in weights.values())
