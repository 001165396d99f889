"""Compile a sharded GPT that is configured with torch's own FSDP classes, and profile a step.

torchrun --standalone --nproc-per-node 2 examples/compile_and_profile.py [BACKEND]
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt import GPT, Block, Config
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_flat import FullyShardedDataParallel as FSDP


def main(backend="inductor"):
    torch.manual_seed(0)
    module = GPT(Config(layers=3, width=32))
    for block in module.blocks:
        block.compile(backend=backend, fullgraph=True)  # equal blocks share one graph
    model = FSDP(
        module, sharding_strategy=ShardingStrategy.FULL_SHARD, auto_wrap_policy=ModuleWrapPolicy({Block})
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    text = torch.tensor(list(f"Rank {dist.get_rank()} learns this line by heart.".encode()))

    def step():
        loss = F.cross_entropy(model(text[None, :-1])[0], text[1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses = [step()]
    with torch.compiler.set_stance("fail_on_recompile"):
        losses += [step() for _ in range(20)]
    with torch.profiler.profile() as profile:
        step()
    if dist.get_rank() == 0:
        print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
        for event in profile.key_averages():
            if event.key.startswith("fsdp_flat."):
                print(f"{event.cpu_time_total:8.0f} us  {event.key}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
