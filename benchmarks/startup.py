"""Measure each rank's memory while a large model starts from the meta device. Linux only.

The peak is the kernel's high-water mark of resident memory, which misses no moment. It counts a shared
page in full on every rank that touched it, so it can only overstate. The figure at rest is the
proportional set size, which counts each shared page once over all ranks.
"""

import argparse
import importlib
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from harness import hardware, launch, markdown_table
from models import GPT, Block

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.wrap import ModuleWrapPolicy

MIB = 2**20


def read_bytes(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def build(args: argparse.Namespace) -> GPT:
    with torch.device("meta"):
        return GPT(args.layers, args.width, args.vocabulary, context=128)


def measure(args: argparse.Namespace) -> list[dict[str, float]]:
    torch.manual_seed(0)
    model = build(args)
    importlib.import_module("torch._dynamo")  # Imports are no part of the model's memory.
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    resident, proportional = read_bytes("status", "VmRSS"), read_bytes("smaps_rollup", "Pss")
    start = time.perf_counter()
    sharded = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({Block}), transport=args.transport)
    mine = {
        "seconds": time.perf_counter() - start,
        "shards": sum(param.nbytes for param in sharded.parameters()),
        "peak": read_bytes("status", "VmHWM") - resident,
        "at rest": read_bytes("smaps_rollup", "Pss") - proportional,
    }
    everyone: list = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("ranks", 4), ("layers", 20), ("width", 2048), ("vocabulary", 8192):
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    parser.add_argument("--transport", default="auto", choices=["auto", "shm", "p2p", "collective"])
    args = parser.parse_args()

    model = build(args)
    total, block = (sum(param.nbytes for param in each.parameters()) for each in (model, model.blocks[0]))
    unit = max(block, total - args.layers * block)
    ranks = launch(measure, args.ranks, args)
    rows = []
    for number, rank in enumerate(ranks):
        figures = rank["shards"], rank["at rest"], rank["peak"], rank["shards"] + 2 * unit
        rows.append([str(number), *(f"{each / MIB:.0f}" for each in figures), f"{rank['seconds']:.1f}"])
    print(f"{total / 4e9:.2f}B parameters, {total / MIB:.0f} MiB, the largest unit {unit / MIB:.0f} MiB")
    print(f"transport {args.transport}; {hardware()}\n")
    header = ["Rank", "Shards, MiB", "At rest, MiB", "Peak, MiB", "Shards and two units, MiB", "Seconds"]
    print(markdown_table(header, rows))
    if any(rank["peak"] > rank["shards"] + 2 * unit for rank in ranks):
        sys.exit("A rank held more than its shards and two units.")


if __name__ == "__main__":
    main()
