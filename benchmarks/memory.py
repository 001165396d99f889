"""Peak memory of building, wrapping and training a model, beyond the sharded state. Needs Linux.

Memory is the ranks' private resident pages plus their shared pages, counted once, less what they hold
when idle. The state is 16 bytes for each trained parameter and 4 for each frozen one. Each contender
runs in fresh processes.
"""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which should count as idle memory.
import torch.distributed as dist
from harness import CONTENDERS, able, best_peer, common_arguments, hardware, launch, markdown_table
from models import MODELS

STEPS = 4
MIB = 2**20


def resident(pids: list[int]) -> int:
    """Bytes of anonymous and shared memory. The kernel splits a shared page among its users."""
    reports = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", reports, re.MULTILINE)))


# Run by a small process of its own, so that sampling goes on while the ranks compute.
SAMPLER = (
    "import re, select, sys\nfrom pathlib import Path\n{source}\n"
    + """
pids, peak = list(map(int, sys.argv[1:])), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.005)[0]:
    peak = max(peak, resident(pids))
print(peak)
"""
)


def measure(model: str, contender: str) -> float:
    """What every rank runs. Rank 0 returns the peak in MiB."""
    workload, pids = MODELS[model], [0] * dist.get_world_size()
    batch = workload.batch(torch.Generator().manual_seed(dist.get_rank()))
    with torch.device("meta"):
        workload.build()  # Whatever the model imports.
    dist.all_gather_object(pids, os.getpid())
    sampler, idle = None, resident(pids)
    if dist.get_rank() == 0:
        command = [sys.executable, "-c", SAMPLER.format(source=inspect.getsource(resident)), *map(str, pids)]
        sampler = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        sampler.stdout.readline()
    dist.barrier()
    trainer = CONTENDERS[contender].build(workload)
    for _ in range(STEPS):
        trainer.step(batch)
    dist.barrier()
    return (int(sampler.communicate("stop")[0]) - idle) / MIB if sampler else 0.0


def main() -> None:
    contenders = ["shm", "shm-orig", "shm-in-backward", "p2p", "fsdp1", "fsdp1-orig", "fsdp2"]
    args = common_arguments(__doc__, ["gpt-12x512", "gpt-16x1024", "lora"], contenders).parse_args()
    print(f"{hardware()}. {args.world_size} gloo ranks of 1 thread, {STEPS} steps.", flush=True)
    for model in args.models:
        workload = MODELS[model]
        with torch.device("meta"):
            state = (
                sum(p.numel() * (16 if p.requires_grad else 4) for p in workload.build().parameters()) / MIB
            )
        peaks = {
            name: launch(measure, args.world_size, model, name) for name in able(args.contenders, workload)
        }
        peer = best_peer(peaks)
        rows = [
            [
                CONTENDERS[name].label,
                f"{peak:.0f}",
                f"{peak - state:.0f}",
                f"{(peak - state) / (peer - state):.2f}" if peer else "-",
            ]
            for name, peak in peaks.items()
        ]
        header = ["Contender", "Peak, MiB", "Beyond the state, MiB", "Of the best peer's"]
        print(
            f"\n**{workload.description}**: state {state:.0f} MiB\n\n{markdown_table(header, rows)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
