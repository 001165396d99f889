"""Accelerate, `Trainer` and Lightning on CPU ranks, against the same script with the library's own DDP."""

import functools
import re
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from common import whole_params
from hugging_face import LAUNCHED, dataset, llama, t5
from lightning.pytorch.strategies import DDPStrategy
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.integrations import ShardedAccelerator, ShardedStrategy, ShardedTrainer
from fsdp_flat.testing import distributed, run

# Adam divides by the gradient's size, so without a large `eps` it would magnify rounding errors.
ADAM = {"lr": 0.01, "eps": 1e-3}


def on_ranks(script, *args, world_size=2, **kwargs):
    """What the script returns on rank 0."""
    return run(functools.partial(script, *args, **kwargs), world_size, env=LAUNCHED)[0]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# Accelerate


def accelerate_script(kind, folder, resume=False, epochs=2, **options):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, iteration=int(resume))
    accelerator = kind(cpu=True, gradient_accumulation_steps=2, project_config=project, **options)
    model, batch_size = llama(), 6 // accelerator.num_processes
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(dataset(24), batch_size))
    if resume:
        accelerator.load_state()
    for _ in range(epochs):
        norms = []
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state()
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model(**batch).logits) for batch in batches])
    assert min(norms) > 0.5
    return {"norms": norms, "logits": logits, "state": accelerator.get_state_dict(model)}


def test_accelerate_matches_ddp_and_resumes_exactly(tmp_path):
    whole = on_ranks(accelerate_script, ShardedAccelerator, tmp_path / "whole")
    torch.testing.assert_close(whole, on_ranks(accelerate_script, Accelerator, tmp_path / "ddp"))
    on_ranks(accelerate_script, ShardedAccelerator, tmp_path / "cut", epochs=1)
    assert_equal(on_ranks(accelerate_script, ShardedAccelerator, tmp_path / "cut", True, epochs=1), whole)


@pytest.mark.parametrize(
    ("saver", "loader"), [(Accelerator, ShardedAccelerator), (ShardedAccelerator, Accelerator)]
)
def test_accelerate_exchanges_checkpoints_with_ddp_at_another_world_size(saver, loader, tmp_path):
    on_ranks(accelerate_script, saver, tmp_path / "cut", epochs=1)
    resumed = on_ranks(accelerate_script, loader, tmp_path / "cut", True, epochs=1, world_size=3)
    torch.testing.assert_close(resumed, on_ranks(accelerate_script, Accelerator, tmp_path / "ddp"))


def test_accelerate_autocasts(tmp_path):
    ours, ddp = (
        on_ranks(accelerate_script, kind, tmp_path / kind.__name__, epochs=1, mixed_precision="bf16")
        for kind in (ShardedAccelerator, Accelerator)
    )
    torch.testing.assert_close(ours["norms"][0], ddp["norms"][0])


@distributed(world_size=2, env=LAUNCHED)
def test_accelerate_saves_a_pretrained_folder_in_the_usual_way(tmp_path):
    accelerator = ShardedAccelerator(cpu=True)
    model = accelerator.prepare(llama())
    accelerator.unwrap_model(model).save_pretrained(
        tmp_path, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
    )
    llama().config.save_pretrained(tmp_path / f"model{dist.get_rank()}")
    accelerator.save_model(model, tmp_path / "model0")
    accelerator.wait_for_everyone()
    for folder in tmp_path, tmp_path / "model0":
        assert_equal(type(llama()).from_pretrained(folder).state_dict(), llama().state_dict())


@distributed(world_size=2, env=LAUNCHED)
def test_accelerate_refuses_what_it_could_not_save(tmp_path):
    with pytest.raises(ValueError, match="Wrap with use_orig_params=True"):
        ShardedAccelerator(cpu=True, fsdp_options={"use_orig_params": False}).prepare(llama())
    accelerator, module = ShardedAccelerator(cpu=True), llama()
    accelerator.prepare(module, torch.optim.AdamW([*module.parameters(), nn.Parameter(torch.ones(2))]))
    with pytest.raises(ValueError, match="a parameter of no prepared model"):
        accelerator.save_state(tmp_path)


# Trainer


def lora():
    return get_peft_model(llama(), LoraConfig(task_type="CAUSAL_LM", r=3, init_lora_weights=False))


class Custom(nn.Module):
    """Not a model of transformers."""

    def __init__(self):
        super().__init__()
        self.inner = llama(tie_word_embeddings=False)

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def arguments(folder, kind=TrainingArguments, **changes):
    options = {
        "use_cpu": True,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.1,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "weight_decay": 0.1,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "disable_tqdm": True,
    }
    return kind(folder, **options | changes)


def trainer_script(kind, make, folder, resume=None, **changes):
    trainer = kind(make(), arguments(folder, **changes), train_dataset=dataset(24), eval_dataset=dataset(5))
    trainer.train(resume and str(resume))
    keys = "loss", "grad_norm", "eval_loss"
    log = {(key, row["step"]): row[key] for row in trainer.state.log_history for key in keys if key in row}
    return {
        "log": {key: torch.tensor(value) for key, value in log.items()},
        "flos": trainer.state.total_flos,
        "final": torch.tensor(trainer.evaluate()["eval_loss"]),
        "params": whole_params(getattr(trainer, "sharded_model", trainer.model)),
    }


@pytest.mark.parametrize("make", [llama, t5, lora, Custom])
def test_trainer_matches_ddp_and_resumes_exactly(make, tmp_path):
    whole = on_ranks(trainer_script, ShardedTrainer, make, tmp_path / "whole")
    assert whole["log"]["grad_norm", 1] > 0.1
    torch.testing.assert_close(whole, on_ranks(trainer_script, Trainer, make, tmp_path / "ddp"))
    checkpoint = tmp_path / "whole" / "checkpoint-2"
    assert_equal(on_ranks(trainer_script, ShardedTrainer, make, tmp_path / "resumed", checkpoint), whole)


def test_trainer_names_the_version_of_transformers_that_setup_asks_for(monkeypatch):
    least = re.search(r"transformers>=[\d.]+", Path(__file__).parents[2].joinpath("setup.py").read_text())[0]
    monkeypatch.setattr("importlib.metadata.version", lambda _: "5.17.0")
    with pytest.raises(ImportError, match=rf"{least} is required.* found transformers==5\.17"):
        ShardedTrainer(llama())


def test_trainer_runs_adafactor_on_whole_matrices(tmp_path):
    script = functools.partial(on_ranks, trainer_script, optim="adafactor")
    whole = script(ShardedTrainer, llama, tmp_path)
    assert_equal(script(ShardedTrainer, llama, tmp_path / "resumed", tmp_path / "checkpoint-2"), whole)
    torch.testing.assert_close(whole, script(Trainer, llama, tmp_path / "ddp"))


def test_trainer_exchanges_checkpoints_with_ddp(tmp_path):
    for saver, loader in (Trainer, ShardedTrainer), (ShardedTrainer, Trainer):
        folder = tmp_path / saver.__name__
        whole = on_ranks(trainer_script, saver, llama, folder)
        resumed = on_ranks(trainer_script, loader, llama, tmp_path / "resumed", folder / "checkpoint-2")
        torch.testing.assert_close(resumed, whole)


def test_trainer_takes_a_wrapper_checkpoints_activations_and_loads_the_best_model(tmp_path):
    # The "best" is the highest loss, so that it is not the last.
    options = {"load_best_model_at_end": True, "greater_is_better": True, "max_grad_norm": 0.0}
    options |= {"activation_checkpointing": True}
    wrapped = lambda: FSDP(llama(), auto_wrap_policy="auto", use_orig_params=True)  # noqa: E731
    ours = on_ranks(trainer_script, ShardedTrainer, wrapped, tmp_path / "ours", **options)
    torch.testing.assert_close(ours, on_ranks(trainer_script, Trainer, llama, tmp_path / "ddp", **options))
    assert ours["final"] == ours["log"]["eval_loss", 2] != ours["log"]["eval_loss", 4]


def test_trainer_predicts_without_training_and_with_generate(tmp_path):
    class ShardedSeq2SeqTrainer(ShardedTrainer, Seq2SeqTrainer):
        pass

    def script(kind):
        args = arguments(tmp_path, Seq2SeqTrainingArguments, eval_strategy="no", predict_with_generate=True)
        return kind(t5(), args).predict(dataset(5), max_new_tokens=3 + dist.get_rank()).predictions

    assert_equal(on_ranks(script, ShardedSeq2SeqTrainer), on_ranks(script, Seq2SeqTrainer))


# Lightning


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = llama()

    def training_step(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.net(**batch).loss, sync_dist=True, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Prewrapped(Automatic):
    """As with `shard_pretrained`."""

    def configure_model(self):
        if isinstance(self.trainer.strategy, ShardedStrategy) and not isinstance(self.net, FSDP):
            self.net = FSDP(self.net, auto_wrap_policy="auto", use_orig_params=True)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.net(**batch).loss)
        self.clip_gradients(self.optimizers(), 0.5, "norm")
        self.optimizers().step()
        self.optimizers().zero_grad()


def lightning_trainer(kind, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return lightning.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy=kind(), **quiet, **options
    )


def lightning_script(kind, make, path, resume=None, epochs=2, **options):
    if make is not Manual:
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    module, trainer = make(), lightning_trainer(kind, max_epochs=epochs, **options)
    batches, held_out = DataLoader(dataset(16), 2), DataLoader(dataset(4), 2)
    trainer.fit(module, batches, held_out, ckpt_path=resume)
    trainer.save_checkpoint(path)
    loss = lightning_trainer(kind, **options).validate(module, held_out, verbose=False)[0]["loss"]
    saved = torch.load(path)
    return {
        "loss": torch.tensor(loss),
        "model": saved["state_dict"],
        "adam": saved["optimizer_states"][0]["state"],
    }


@pytest.mark.parametrize("make", [Automatic, Manual])
def test_lightning_matches_ddp_and_resumes_exactly(make, tmp_path):
    whole = on_ranks(lightning_script, ShardedStrategy, make, tmp_path / "whole")
    torch.testing.assert_close(whole, on_ranks(lightning_script, DDPStrategy, make, tmp_path / "ddp"))
    cut = tmp_path / "cut"
    on_ranks(lightning_script, ShardedStrategy, make, cut, epochs=1)
    assert_equal(on_ranks(lightning_script, ShardedStrategy, make, tmp_path / "resumed", cut), whole)
    torch.testing.assert_close(on_ranks(lightning_script, DDPStrategy, make, tmp_path / "ddp", cut), whole)


def test_lightning_takes_a_module_that_holds_a_wrapper(tmp_path):
    ours, ddp = (
        on_ranks(lightning_script, kind, Prewrapped, tmp_path / "last", epochs=1)
        for kind in (ShardedStrategy, DDPStrategy)
    )
    torch.testing.assert_close(ours, ddp)


def test_lightning_autocasts(tmp_path):
    ours, ddp = (
        on_ranks(lightning_script, kind, Automatic, tmp_path / "last", precision="bf16-mixed", max_steps=1)
        for kind in (ShardedStrategy, DDPStrategy)
    )
    torch.testing.assert_close(ours["model"], ddp["model"])


def test_lightning_refuses_the_wrappers_options_as_keywords():
    with pytest.raises(TypeError, match=r"Unknown arguments \['cpu_offload'\]"):
        ShardedStrategy(cpu_offload=True)
