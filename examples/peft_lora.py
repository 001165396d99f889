"""Train fp32 LoRA adapters on a bf16 base that no rank holds whole, and save only the adapters.

torchrun --standalone --nproc-per-node=2 examples/peft_lora.py [MODEL] [OUT]
"""

import sys

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fsdp_flat.integrations import shard_pretrained

TEXTS = ["Frozen weights get no gradient.", "Only the adapters are reduced."]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", out="out/adapter"):
    tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    module = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8))
    model = shard_pretrained(module, name, use_orig_params=True)

    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=2e-3)
    ids = tokenizer(TEXTS[dist.get_rank() % len(TEXTS)], return_tensors="pt").input_ids
    for step in range(3):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"rank {dist.get_rank()}, step {step}: loss {loss.item():.3f}")
    model.save_pretrained(out)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
