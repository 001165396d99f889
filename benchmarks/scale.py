"""Whether a rank's own work grows with the world size, measured in torch's fake process group on the CPU.

The fake group has no side channel, so that is left out. It also fills in a gather with one copy for each
rank, which is its cost and not ours, so here a collective only zeroes its output.
"""

import argparse
import os
import statistics
import time
import timeit
from typing import Any

import torch
import torch.distributed as dist
from harness import Trainer, hardware, markdown_table
from models import MODELS, Workload
from torch.testing._internal.distributed.fake_pg import FakeStore

import fsdp_flat
from fsdp_flat._base import _torch
from fsdp_flat.wrap import ModuleWrapPolicy

WARM_UP_STEPS = 2


def zero_output(output: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    output.zero_()


def measure(workload: Workload, strategy: str, world_size: int, steps: int) -> tuple[float, float]:
    """The seconds that wrapping takes, and those of the median step."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    module, batch = workload.build(), workload.batch(torch.Generator())
    start = time.perf_counter()
    model = fsdp_flat.FullyShardedDataParallel(
        module,
        auto_wrap_policy=ModuleWrapPolicy(workload.unit_classes(module)),
        sharding_strategy=fsdp_flat.ShardingStrategy[strategy],
        use_orig_params=True,
        transport="collective",
    )
    construction = time.perf_counter() - start
    trainer = Trainer(model)
    times = timeit.repeat(lambda: trainer.step(batch), number=1, repeat=WARM_UP_STEPS + steps)
    dist.destroy_process_group()
    return construction, statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="gpt-48x64", help="default: %(default)s")
    add("--world-sizes", type=int, nargs="+", default=[8, 512, 4096], help="default: %(default)s")
    add("--steps", type=int, default=9, help="timed steps (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 1 or any(size < 8 or size % 8 for size in args.world_sizes):
        parser.error("--steps must be at least 1, and each world size a multiple of 8")
    torch.set_num_threads(1)
    os.environ["LOCAL_WORLD_SIZE"] = "8"  # the ranks of a host, for hybrid sharding
    _torch.all_gather = _torch.reduce_scatter = zero_output
    measure(MODELS["gpt-tiny"], "FULL_SHARD", 8, 1)  # pays for the imports
    workload = MODELS[args.model]
    rows = [
        [f"{strategy}, {size}", *(f"{1000 * s:.1f}" for s in measure(workload, strategy, size, args.steps))]
        for strategy in ("FULL_SHARD", "HYBRID_SHARD")
        for size in args.world_sizes
    ]
    header = ["Strategy, ranks", "Construction, ms", "Step, ms"]
    print(f"{hardware()}\n\n**{workload.description}**\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
