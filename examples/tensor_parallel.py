"""Split the GPT's MLPs over pairs of ranks, shard everything over the pairs, and save a checkpoint.

torchrun --standalone --nproc-per-node 4 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt import GPT, Config
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fsdp_flat
from fsdp_flat import FullyShardedDataParallel as FSDP


def main():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    module = GPT(Config(layers=2, width=32))
    for block in module.blocks:
        parallelize_module(block.mlp, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = FSDP(module, auto_wrap_policy="auto", device_mesh=mesh["dp"], use_orig_params=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    # The ranks of a pair work on the same data.
    text = torch.tensor(list(f"Pair {mesh['dp'].get_local_rank()} learns this line by heart.".encode()))
    losses = []
    for _ in range(20):
        loss = F.cross_entropy(model(text[None, :-1])[0], text[1:])
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    fsdp_flat.save_checkpoint("out/tensor_parallel", model, optimizer)
    if dist.get_rank() == 0:
        print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
