"""Time how long `save_checkpoint` holds up training, with `wait=True` and with `wait=False`.

The two forms take turns, and each save is over before the next begins. A time is that of the slowest rank.
"""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from harness import CONTENDERS, common_arguments, hardware, launch, markdown_table
from models import MODELS

from fsdp_flat import save_checkpoint


def measure(model: str, contender: str, rounds: int, folder: str) -> list[list[float]]:
    """What every rank runs. Returns each round's milliseconds for the two calls, and until the commit."""
    workload = MODELS[model]
    trainer = CONTENDERS[contender].build(workload)
    batch = workload.batch(torch.Generator().manual_seed(dist.get_rank()))
    trainer.step(batch)
    save_checkpoint(folder, trainer.model, trainer.optimizer)  # to import DCP, and have one to replace
    times = []
    for _ in range(1 + rounds):
        row = []
        for wait in True, False:
            trainer.step(batch)
            dist.barrier()
            start = time.perf_counter()
            pending = save_checkpoint(folder, trainer.model, trainer.optimizer, wait=wait)
            row.append(time.perf_counter() - start)
        pending.wait()
        slowest = 1000 * torch.tensor([*row, time.perf_counter() - start])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(slowest.tolist())
    return times


def main() -> None:
    parser = common_arguments(__doc__, ["gpt-48x64", "gpt-12x512"], ["shm", "shm-orig"])
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{hardware()}. {args.world_size} gloo ranks of 1 thread, {args.rounds} rounds.", flush=True)
    rows = []
    for model in args.models:
        for contender in args.contenders:
            with tempfile.TemporaryDirectory() as folder:
                first, *later = launch(measure, args.world_size, model, contender, args.rounds, folder)
            blocking, stall, whole = map(statistics.median, zip(*later, strict=True))
            cells = [f"{blocking:.0f}", f"{stall:.0f}", f"{stall / blocking:.0%}", f"{first[1]:.0f}"]
            rows.append([f"{model}, {contender}", *cells, f"{whole:.0f}"])
    titles = ["Median, ms", "`wait=True`", "`wait=False`", "Share", "Its first call", "Until it commits"]
    print(markdown_table(titles, rows))


if __name__ == "__main__":
    main()
