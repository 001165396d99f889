"""Fine-tune with the Trainer of transformers, evaluate, and save a folder that loads without fsdp_flat.

torchrun --standalone --nproc-per-node=2 examples/with_trainer.py [MODEL] [OUT]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from fsdp_flat.integrations import ShardedTrainer


def main(name="distilbert/distilgpt2", out="out/trainer"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = tokenizer([f"Rank {n} holds shard {n}." for n in range(10)]).input_ids
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    args = TrainingArguments(
        out,
        use_cpu=not torch.cuda.is_available(),
        max_steps=2,
        learning_rate=2e-4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=1,
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    trainer = ShardedTrainer(model, args, train_dataset=data[:8], eval_dataset=data[8:])
    trainer.train()  # to go on from the last checkpoint, pass resume_from_checkpoint=True
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
