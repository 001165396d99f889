"""Shard a GPT within small groups of ranks, and replicate it across the groups.

    torchrun --standalone --nproc-per-node=4 examples/hybrid_sharding.py --shard-size 2

Parameters are gathered only inside a group, so make a group of the ranks with the fastest links, usually
those of one host. Between groups only the gradients of a shard travel, once a step.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt import GPT, Block, Config
from torch.distributed.device_mesh import init_device_mesh

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardingStrategy
from fsdp_flat.wrap import ModuleWrapPolicy


def train(shard_size: int, steps: int, device: str = "cpu") -> list[float]:
    replicas = dist.get_world_size() // shard_size
    mesh = init_device_mesh(device, (replicas, shard_size), mesh_dim_names=("replicate", "shard"))
    config = Config(layers=2, width=64, context=32)
    torch.manual_seed(0)
    model = FSDP(
        GPT(config).to(device),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=mesh,  # Leave it out to shard within each host.
        auto_wrap_policy=ModuleWrapPolicy({Block}),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    text = torch.tensor(list(topics["types"].encode()), device=device)
    windows = text.unfold(0, config.context + 1, 1)

    torch.manual_seed(dist.get_rank())  # Every rank has its own data, replicas too.
    losses = []
    for step in range(steps):
        batch = windows[torch.randint(len(windows), (8,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0 and (step + 1) % 10 == 0:
            print(f"{replicas} replicas of {shard_size} shards, step {step + 1}: loss {losses[-1]:.2f}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shard-size", type=int, default=2, help="ranks in a group (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=50, help="optimizer steps (default: %(default)s)")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun")
    if args.shard_size < 1 or int(os.environ["WORLD_SIZE"]) % args.shard_size:
        parser.error(f"--shard-size must divide the number of ranks, {os.environ['WORLD_SIZE']}")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(args.shard_size, args.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
