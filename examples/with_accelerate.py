"""An Accelerate loop with accumulation and clipping. Run it again and it resumes.

torchrun --standalone --nproc-per-node=2 examples/with_accelerate.py [MODEL] [OUT]
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_flat.integrations import ShardedAccelerator


def main(name="distilbert/distilgpt2", out="out/accelerate"):
    accelerator = ShardedAccelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    rows = AutoTokenizer.from_pretrained(name)([f"Rank {n} holds shard {n}." for n in range(8)]).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(torch.tensor(rows)))
    if Path(out).exists():
        accelerator.load_state(out)

    for ids in batches:
        with accelerator.accumulate(model):
            loss = model(ids, labels=ids).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.3f}")
    accelerator.save_state(out)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
