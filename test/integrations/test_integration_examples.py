"""The examples of the integrations, on a small Llama with a real tokenizer. Each must have learnt its text."""

import runpy
from pathlib import Path

import pytest
import torch
from hugging_face import LAUNCHED, downloaded, llama
from peft import PeftModel
from safetensors.torch import load_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_flat.testing import run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SHARDS = "Rank 1 holds shard 1."


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    tokenizer = AutoTokenizer.from_pretrained(downloaded("distilbert/distilgpt2"))
    tokenizer.save_pretrained(folder)
    run(lambda: llama(vocab_size=len(tokenizer)).save_pretrained(folder), world_size=1)
    return folder, tokenizer


def from_folder(start, out):
    return AutoModelForCausalLM.from_pretrained(out)


def from_accelerate(start, out):
    load_model(start, out / "model.safetensors")
    return start


def from_lightning(start, out):
    (path,) = out.glob("checkpoints/*.ckpt")
    torch.nn.ModuleDict({"net": start}).load_state_dict(torch.load(path)["state_dict"])
    return start


@pytest.mark.parametrize(
    ("example", "text", "load"),
    [
        ("transformers_finetune", "A unit is gathered and released as one.", from_folder),
        ("peft_lora", "Only the adapters are reduced.", PeftModel.from_pretrained),
        ("with_accelerate", SHARDS, from_accelerate),
        ("with_trainer", SHARDS, from_folder),
        ("with_lightning", SHARDS, from_lightning),
    ],
)
def test_example(example, text, load, pretrained, tmp_path):
    (folder, tokenizer), out = pretrained, tmp_path / "out"
    main = runpy.run_path(str(EXAMPLES / f"{example}.py"))["main"]
    run(main, args=(str(folder), str(out)), env=LAUNCHED | {"CUDA_VISIBLE_DEVICES": ""})

    def losses():
        ids, model = tokenizer(text, return_tensors="pt").input_ids, from_folder(None, folder)
        return model(ids, labels=ids).loss.item(), load(model, out)(ids, labels=ids).loss.item()

    ((before, after),) = run(losses, world_size=1)
    assert after < before - 1e-3
