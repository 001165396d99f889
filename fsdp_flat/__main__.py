"""The command line: `python -m fsdp_flat` with `plan`, `export` or `inspect`."""

import argparse
import importlib
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._comm import TRANSPORTS
from .api import CPUOffload, MixedPrecision
from .planning import plan

_DTYPES = ("float32", "bfloat16", "float16")
_OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adafactor": torch.optim.Adafactor,
    "muon": torch.optim.Muon,
    "sgd": torch.optim.SGD,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fsdp_flat")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., Any]:
        each = commands.add_parser(name, help=summary, description=summary)
        each.set_defaults(handler=run)
        return each.add_argument

    summary = "Predict each rank's memory and traffic for a transformers model, from its config alone."
    add = command("plan", _plan, summary)
    add("model", metavar="MODEL", help="a Hugging Face name, a config.json, or a folder with one")
    add("--world-size", type=int, required=True, metavar="N", help="the number of ranks")
    add(
        "--ranks-per-host",
        type=int,
        metavar="N",
        help="default: the largest divisor of the world size up to 8",
    )
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    add("--transport", choices=TRANSPORTS, default="auto", help="default: %(default)s")
    add(
        "--dtype",
        choices=_DTYPES,
        default="float32",
        help="of shards and optimizer state; default: %(default)s",
    )
    add("--param-dtype", choices=_DTYPES, help="mixed precision: the dtype to compute in")
    add("--reduce-dtype", choices=_DTYPES, help="mixed precision: the dtype to average gradients in")
    add("--optimizer", choices=_OPTIMIZERS, default="adamw", help="default: %(default)s")
    add("--cpu-offload", action="store_true", help="keep shards, gradients and optimizer state on the host")

    add = command("export", _export, "Turn a checkpoint into safetensors files that from_pretrained reads.")
    add("run", metavar="RUN", help="a folder or URL that save_checkpoint has written")
    add("out", metavar="OUT", type=Path, help="a local folder that has no model.safetensors yet")
    add("--earlier", type=int, default=0, metavar="N", help="which kept checkpoint; default: 0, the latest")
    add("--dtype", choices=_DTYPES, help="cast floating-point tensors; default: as they were saved")
    add("--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="of a file; default: %(default)s")
    add("--prefix", default="", metavar="NAME", help="export only this submodule, under its own keys")
    add(
        "--config",
        type=Path,
        metavar="PATH",
        help="a config.json or its folder; default: the model's, as saved",
    )

    add = command("inspect", _inspect, "List the checkpoints in a folder, and verify their checksums.")
    add("run", metavar="RUN", help="a folder or URL that save_checkpoint has written")
    add("--keys", action="store_true", help="also list each tensor")
    return parser


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 5GB, not {text!r}")
    return int(float(match[1]) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}[match[2]])


def _read_config(source: str, transformers: Any) -> Any:
    path = Path(source).expanduser()
    if path.exists() or path.suffix == ".json" or source.startswith((".", "/", "~")):
        path = path / "config.json" if path.is_dir() else path
    else:
        path = Path(transformers.utils.cached_file(source, "config.json"))
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    kind = values.get("model_type") if isinstance(values, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"{path} has no model_type, so it is not the config of a transformers model.")
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model of type {kind!r}, and the code that comes "
            "with a config is never run. Build the model on the meta device, and pass it to fsdp_flat.plan."
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(values)


def _meta_model(source: str, dtype: torch.dtype) -> nn.Module:
    """Built from classes of transformers itself, whatever code the config points to."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise ValueError("Reading a model's config needs transformers: pip install transformers") from None
    config = _read_config(source, transformers)
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    known = [
        each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
    ]
    # A config that names no class is taken for that of a language model, whose head may be large.
    mappings = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    )
    known = known or [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not known:
        raise ValueError(f"The config of {source} names no class of transformers under `architectures`.")
    with torch.device("meta"):
        return known[0](config).to(dtype)


def _plan(args: argparse.Namespace) -> None:
    dtypes = [name and getattr(torch, name) for name in (args.dtype, args.param_dtype, args.reduce_dtype)]
    try:
        model = _meta_model(args.model, dtypes[0])
    except Exception as error:  # each model class has its own ways to reject a config
        sys.exit(f"Cannot build {args.model}: {error}")
    try:
        result = plan(
            model,
            args.world_size,
            mixed_precision=MixedPrecision(*dtypes[1:]),
            cpu_offload=CPUOffload(args.cpu_offload),
            transport=args.transport,
            device=args.device,
            ranks_per_host=args.ranks_per_host,
            optimizer=_OPTIMIZERS[args.optimizer],
        )
    except ValueError as error:
        sys.exit(str(error))
    print(result)


def _export(args: argparse.Namespace) -> None:
    try:
        from .checkpoint.folder.exporting import export
    except ModuleNotFoundError as error:
        sys.exit(f"Exporting needs {error.name}. Install fsdp_flat with its `export` extra.")
    options = {"earlier": args.earlier, "prefix": args.prefix, "config": args.config}
    dtype = args.dtype and getattr(torch, args.dtype)
    try:
        print(export(args.run, args.out, dtype=dtype, file_bytes=args.max_shard_size, **options))
    except Exception as error:  # each kind of storage has its own
        sys.exit(f"Cannot export {args.run}: {error}")


def _inspect(args: argparse.Namespace) -> None:
    from .checkpoint.folder.inspecting import inspect

    try:
        whole = inspect(args.run, keys=args.keys)
    except Exception as error:
        sys.exit(f"Cannot inspect {args.run}: {error}")
    if not whole:
        sys.exit(1)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    args.handler(args)


if __name__ == "__main__":
    main()
