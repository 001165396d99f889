"""Train the GPT with Muon for the blocks' matrices and AdamW for the rest.

torchrun --standalone --nproc-per-node 2 examples/muon.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpt import GPT, Config

import fsdp_flat.optim
from fsdp_flat import FullyShardedDataParallel as FSDP


def main():
    torch.manual_seed(0)
    model = FSDP(GPT(Config(layers=2, width=32)), auto_wrap_policy="auto", use_orig_params=True)
    matrices, others = [], []
    for name, param in model.named_parameters():
        (matrices if param.ndim == 2 and name.startswith("blocks.") else others).append(param)
    optimizers = [fsdp_flat.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]

    text = torch.tensor(list(f"Rank {dist.get_rank()} learns this line by heart.".encode()))
    losses = []
    for _ in range(20):
        loss = F.cross_entropy(model(text[None, :-1])[0], text[1:])
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
