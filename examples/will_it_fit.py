"""See what a GPT of 6 billion parameters would take on 64 GPUs, with no GPU and no process group.

python examples/will_it_fit.py
"""

import torch
from gpt import GPT, Config

import fsdp_flat

with torch.device("meta"):
    model = GPT(Config(layers=32, width=4096, heads=32, context=4096))
plan = fsdp_flat.plan(model, world_size=64, mixed_precision=fsdp_flat.MixedPrecision(torch.bfloat16))
print(plan)
fitting = [strategy.name for strategy, estimate in plan.strategies.items() if estimate.peak < 16 * 2**30]
print("\nUnder 16 GiB before activations:", ", ".join(fitting))
