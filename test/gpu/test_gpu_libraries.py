"""transformers, its `Trainer` and Lightning on two NCCL ranks, each of which stands for a host."""

import os

import pytest
import torch
import torch.distributed as dist
from cards import on_gpu_and_cpu, on_ranks
from common import whole_params
from torch.utils.data import DataLoader

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import integrations

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
hugging_face = pytest.importorskip("hugging_face")


def on_two_hosts(body, kind):
    def main(device):
        os.environ["GROUP_RANK"] = str(dist.get_rank())
        return body(device)

    return on_ranks(main, kind, "nccl", 2, **hugging_face.LAUNCHED, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


@on_gpu_and_cpu
def test_generating_saving_and_loading(kind, tmp_path):
    def body(device):
        plain = hugging_face.llama().to(device).eval()
        model = FSDP(hugging_face.llama(), auto_wrap_policy="auto", device_id=device).eval()
        prompt, length = hugging_face.tokens(dist.get_rank()).to(device), 2 + dist.get_rank()
        want = plain.generate(prompt, max_new_tokens=length)
        assert torch.equal(model.generate(prompt, max_new_tokens=length), want)
        model.save_pretrained(tmp_path)
        with torch.device("meta"):
            empty = type(plain)(plain.config)
        loaded = integrations.shard_pretrained(empty, tmp_path, device_id=device).eval()
        torch.testing.assert_close(loaded(prompt).logits, plain(prompt).logits)

    on_ranks(body, kind, "nccl", 2)


@on_gpu_and_cpu
def test_trainer_in_fp16_matches_ddp_after_resuming(kind, tmp_path):
    pytest.importorskip("transformers", minversion="5.27")  # what setup.py asks for

    def train(trainer_class, folder, resume=None):
        def body(device):
            arguments = transformers.TrainingArguments(
                tmp_path / folder,
                use_cpu=kind == "cpu",
                fp16=kind == "cuda",
                max_steps=4,
                save_steps=2,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                learning_rate=0.01,
                adam_epsilon=1e-2,
                disable_tqdm=True,
            )
            trainer = trainer_class(hugging_face.llama(), arguments, train_dataset=hugging_face.dataset(32))
            trainer.train(resume)
            return whole_params(getattr(trainer, "sharded_model", trainer.model))

        return on_two_hosts(body, kind)

    want = train(transformers.Trainer, "ddp")
    got = train(integrations.ShardedTrainer, "ours", str(tmp_path / "ddp" / "checkpoint-2"))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3)


@on_gpu_and_cpu
def test_lightning_in_fp16_matches_ddp(kind, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = hugging_face.llama()

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def train(strategy):
        def body(device):
            trainer = lightning.Trainer(
                accelerator=kind,
                devices=1,
                num_nodes=2,
                strategy=strategy(),
                precision="16-mixed" if kind == "cuda" else None,
                max_epochs=2,
                gradient_clip_val=0.5,
                **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
            )
            trainer.fit(Module(), DataLoader(hugging_face.dataset(16), 2))
            trainer.save_checkpoint(tmp_path / "saved")
            return torch.load(tmp_path / "saved")["state_dict"]

        return on_two_hosts(body, kind)

    want = train(lightning.pytorch.strategies.DDPStrategy)
    torch.testing.assert_close(train(integrations.ShardedStrategy), want, rtol=0, atol=1e-3)
