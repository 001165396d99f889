"""Fine-tune with Lightning, which starts the ranks itself, and save an ordinary Lightning checkpoint.

python examples/with_lightning.py [MODEL] [OUT]
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_flat.integrations import ShardedStrategy


class LanguageModel(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, ids):
        return self.net(ids, labels=ids).loss

    def validation_step(self, ids):
        self.log("loss", self.net(ids, labels=ids).loss, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


def main(name="distilbert/distilgpt2", out="out/lightning"):
    texts = [f"Rank {n} holds shard {n}." for n in range(10)]
    rows = torch.tensor(AutoTokenizer.from_pretrained(name)(texts).input_ids)
    trainer = lightning.Trainer(
        strategy=ShardedStrategy(),
        accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        default_root_dir=out,
        logger=False,
    )
    # To resume, pass ckpt_path.
    trainer.fit(LanguageModel(name), DataLoader(rows[:8]), DataLoader(rows[8:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
