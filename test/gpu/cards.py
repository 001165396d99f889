"""Starting ranks on CUDA cards, or on the CPU as a rehearsal, which shows only that a test itself runs."""

import os

import pytest
import torch
import torch.distributed as dist

from fsdp_flat.testing import run

CARDS = torch.cuda.device_count()  # asks NVML, so ranks can still be forked

needs_gpu = pytest.mark.skipif(not CARDS, reason="needs a CUDA GPU")
on_gpu_and_cpu = pytest.mark.parametrize(
    "kind", [pytest.param("cuda", marks=needs_gpu), pytest.param("cpu", id="rehearsal")]
)


def on_ranks(body, kind, backend, world_size, **env):
    """Call `body(device)`, and return the first rank's result. Ranks share cards if there are too few."""

    def main():
        if world_size > CARDS:  # NCCL lets ranks share a card only if it takes them for different hosts
            os.environ["NCCL_HOSTID"] = f"host{dist.get_rank()}"
        return body(torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind))

    env = {"LOCAL_WORLD_SIZE": str(min(2, world_size))} | env
    return run(main, world_size, backend=backend if kind == "cuda" else "gloo", timeout=300, env=env)[0]
