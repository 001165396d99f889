"""`python -m fsdp_flat export` and `inspect`."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpointing import adamw
from hugging_face import VOCABULARY, auto_class, gpt2, llama, lm_loss, t5, tokens
from peft import LoraConfig
from safetensors.torch import load_file
from stamps import Stamped
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import save_checkpoint
from fsdp_flat.__main__ import main
from fsdp_flat.testing import distributed, run

FORMAT_1 = Path(__file__).parent / "data" / "checkpoint_format_1"


def command(*words):
    main(list(map(str, words)))


def mixtral():
    """Its experts are stacked in memory, and apart in the files of `save_pretrained`."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return MixtralForCausalLM(
        MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=1, num_local_experts=3, **sizes)
    )


def tied_by_hand():
    model = llama(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


@distributed(world_size=1)
def test_mixed_dtypes_load_unrounded(tmp_path):
    model = llama().bfloat16()
    model.model.norm.weight.data = torch.rand(model.model.norm.weight.shape)
    want = {key: value.float().clone() for key, value in model.state_dict().items()}
    save_checkpoint(tmp_path / "run", FSDP(model, use_orig_params=True))
    command("export", tmp_path / "run", tmp_path / "out")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), want, rtol=0, atol=0)


@pytest.mark.parametrize("make", [gpt2, t5, mixtral, tied_by_hand])
@distributed
def test_from_pretrained_reads_an_export(make, tmp_path):
    plain = make()
    plain.generation_config.max_new_tokens = 5
    model = FSDP(plain, auto_wrap_policy="auto", use_orig_params=make is not gpt2)
    optimizer = adamw(model)
    lm_loss(model, dist.get_rank()).backward()
    optimizer.step()
    save_checkpoint(tmp_path / "run", model, optimizer)
    want, logits = model.state_dict(), model.eval()(input_ids=tokens(0), labels=tokens(0)).logits
    out = tmp_path / str(dist.get_rank())
    command("export", tmp_path / "run", out, *["--max-shard-size", "5KB"] * dist.get_rank())

    files = [load_file(path) for path in out.glob("*.safetensors")]
    assert len(files) > 2 if dist.get_rank() else len(files) == 1
    if dist.get_rank():
        assert all(len(file) == 1 or sum(each.nbytes for each in file.values()) <= 5000 for file in files)
    loaded, report = auto_class(plain.config).from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert_close(loaded.state_dict(), dict(want), rtol=0, atol=0)
    assert_close(loaded(input_ids=tokens(0), labels=tokens(0)).logits, logits)
    assert loaded.generation_config.max_new_tokens == 5 and loaded.config.architectures == [
        type(plain).__name__
    ]
    is_tied = loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert is_tied == (make in (gpt2, t5)) == all("lm_head.weight" not in file for file in files)


@distributed(world_size=1)
def test_a_submodule_with_a_given_config_and_dtype(tmp_path):
    inner = llama()
    inner.config.save_pretrained(tmp_path / "base")
    want = {key: value.bfloat16() for key, value in inner.state_dict().items()}
    save_checkpoint(tmp_path / "run", FSDP(nn.ModuleDict({"policy": inner, "value": nn.Linear(2, 2)})))
    options = "--prefix", "policy", "--config", tmp_path / "base", "--dtype", "bfloat16"
    command("export", tmp_path / "run", tmp_path / "out", *options)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(loaded.state_dict(), want, rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    (tmp_path / "out" / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"config\.json exists"):
        command("export", tmp_path / "run", tmp_path / "out", *options)
    command("export", tmp_path / "run", tmp_path / "base", *options)  # its own config may be rewritten


@distributed(world_size=1)
def test_adapters_are_not_passed_off_as_a_pretrained_model(tmp_path):
    model, out = llama(), tmp_path / "out"
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    save_checkpoint(tmp_path / "run", FSDP(model, use_orig_params=True))
    with pytest.raises(SystemExit, match="PEFT adapters"):
        command("export", tmp_path / "run", out)
    assert not out.exists()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command("export", tmp_path / "run", out, "--prefix", "model")
    assert "not from_pretrained" in printed.getvalue()


def test_format_1(tmp_path, capsys):
    command("export", FORMAT_1, tmp_path)
    printed = capsys.readouterr()
    assert "also needs a config.json" in printed.out and "100%" in printed.err
    weights = load_file(tmp_path / "model.safetensors")
    assert weights.keys() == nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).state_dict().keys()
    assert_close(weights["0.weight"], torch.arange(9.0).view(3, 3))
    command("inspect", FORMAT_1, "--keys")
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("'step': 7", "0.weight  (3, 3)  float32", "right for all"))


def test_kept_checkpoints_damage_and_bad_input(tmp_path, capsys):
    folder, out = tmp_path / "run", tmp_path / "out"
    run(lambda: [Stamped(64).save(folder, number, keep=2) for number in (1, 2)])
    command("inspect", folder)
    assert capsys.readouterr().out.count("4 tensors, 0.0 MB: 4,355 float32") == 2

    path = max(folder.glob("*/__1_0.distcp"))
    data = bytearray(path.read_bytes())
    data[data.index(torch.full([64], 2.0).numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(SystemExit, match="1"):
        command("inspect", folder)
    latest, earlier = capsys.readouterr().out.split("(earlier=1)")
    assert "DAMAGED" in latest and "model.0.weight" in latest and "right for all" in earlier

    (tmp_path / "list.json").write_text(json.dumps([]))
    for message, words in {
        "checksum is wrong": ("export", folder, out, "--max-shard-size", "1"),
        "no complete checkpoint": ("export", tmp_path / "nowhere", out),
        "none that is 2 earlier": ("export", folder, out, "--earlier", 2),
        "begins with `head`": ("export", folder, out, "--prefix", "head"),
        "not a config": ("export", folder, out, "--config", tmp_path / "list.json"),
        "File exists": ("export", folder, tmp_path / "list.json"),
        "cannot open the URL": ("inspect", "s4://bucket"),
        "Cannot inspect": ("inspect", tmp_path / "nowhere"),
    }.items():
        with pytest.raises(SystemExit, match=message):
            command(*words)
        assert not list(out.iterdir())
    command("export", folder, out, "--earlier", 1)
    shutil.rmtree(folder)
    with pytest.raises(SystemExit, match="left as it is"):
        command("export", FORMAT_1, out)
    assert load_file(out / "model.safetensors")["1.bias"].tolist() == [1, 1, 1]
