"""Train on 2 CPU ranks, then resume on 3 with other units: python examples/resume_elsewhere.py"""

import tempfile

import torch
import torch.distributed as dist
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import load_checkpoint, save_checkpoint
from fsdp_flat.testing import run
from fsdp_flat.wrap import ModuleWrapPolicy


def train(folder: str, policy: ModuleWrapPolicy | None, resume: bool, until: int) -> float:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 1))
    model = FSDP(net, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    first = load_checkpoint(folder, model, optimizer)["step"] if resume else 0

    for step in range(first, until):
        # The same 12 samples a step, however many ranks share them.
        samples = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
        x = samples.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()

    save_checkpoint(folder, model, optimizer, {"step": until})
    with torch.no_grad():
        return model(torch.full([8], 0.25)).item()


if __name__ == "__main__":
    layers = ModuleWrapPolicy([nn.Linear])
    with tempfile.TemporaryDirectory() as folder:
        straight = run(train, world_size=2, args=(folder, layers, False, 40))[0]
        run(train, world_size=2, args=(folder, layers, False, 20))
        resumed = run(train, world_size=3, args=(folder, None, True, 40))[0]
    print(f"40 steps on 2 ranks predict {straight:.5f}.")
    print(f"20 steps on 2 ranks and 20 on 3 predict {resumed:.5f}.")
