"""Start a pretrained model from the meta device, fine-tune it, generate, and save a plain folder.

torchrun --standalone --nproc-per-node=2 examples/transformers_finetune.py [MODEL] [OUT]
"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fsdp_flat.integrations import shard_pretrained

TEXTS = ["A shard is one rank's slice of a flat parameter.", "A unit is gathered and released as one."]


def main(name="distilbert/distilgpt2", out="out/finetuned"):
    tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = shard_pretrained(module, name, use_orig_params=True)  # each rank reads its own bytes
    model.activation_checkpointing_enable()

    params = list(model.parameters())
    groups = [
        {"params": [param for param in params if param.ndim >= 2], "weight_decay": 0.1},
        {"params": [param for param in params if param.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-4)
    ids = tokenizer(TEXTS[dist.get_rank() % len(TEXTS)], return_tensors="pt").input_ids
    for step in range(3):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"rank {dist.get_rank()}, step {step}: loss {loss.item():.3f}")

    model.eval()
    print(tokenizer.decode(model.generate(ids[:, :3], max_new_tokens=8)[0]))
    model.save_pretrained(out)  # all ranks call it, and one writes
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
