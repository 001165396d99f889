"""The command line: `python -m fsdp_flat plan MODEL --world-size N`."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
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
    summary = "Predict each rank's memory and traffic for a transformers model, from its config alone."
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "plan", help=summary, description=summary
    )
    add = command.add_argument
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
    return parser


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


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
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


if __name__ == "__main__":
    main()
