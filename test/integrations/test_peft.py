"""PEFT's adapters on a sharded base."""

import pytest
import torch
import torch.distributed as dist
from common import assert_same_params, backward_both
from hugging_face import gpt2, llama, lm_loss, t5, tokens
from peft import LoraConfig, PeftModel, PromptEncoderConfig, get_peft_model
from peft.utils.other import fsdp_auto_wrap_policy
from safetensors.torch import load_file

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.integrations import load_pretrained, plain_view, shard_pretrained
from fsdp_flat.testing import distributed

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Setting `save_embedding_layers`")


def lora(base, **options):
    torch.manual_seed(1)
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    return get_peft_model(base, LoraConfig(task_type=task, **{"r": 3, "init_lora_weights": False} | options))


def train_both(plain, model):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for step in range(2):
        backward_both(plain, model, step, lm_loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("make", [gpt2, llama, t5])
@pytest.mark.parametrize("theirs", [False, True], ids=["auto", "peft_policy"])
@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(world_size=2)
def test_lora_trains_generates_and_saves(make, theirs, use_orig_params, tmp_path):
    plain, module = lora(make()), lora(make())
    policy = fsdp_auto_wrap_policy(module) if theirs else "auto"
    model = FSDP(module, auto_wrap_policy=policy, use_orig_params=use_orig_params)
    train_both(plain, model)
    assert_same_params(model, plain)
    assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()
    prompt = {"input_ids": tokens(dist.get_rank()), "max_new_tokens": 2 + dist.get_rank()}
    assert torch.equal(model.generate(**prompt), plain.generate(**prompt))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(PeftModel.from_pretrained(make(), tmp_path).state_dict(), plain.state_dict())


@pytest.mark.parametrize("checkpointing", [False, True])
@distributed(world_size=2)
def test_fp32_adapters_on_a_bf16_base(checkpointing):
    plain, model = lora(llama().bfloat16()), FSDP(lora(llama().bfloat16()), auto_wrap_policy="auto")
    if checkpointing:
        model.activation_checkpointing_enable()
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {
        (torch.float32, True),
        (torch.bfloat16, False),
    }
    train_both(plain, model)
    assert_same_params(model, plain)


@distributed(world_size=2)
def test_frozen_weights_get_no_gradient_and_no_reduction():
    model, reduced = FSDP(lora(llama()), auto_wrap_policy="auto"), []

    def hook(state, whole, shard):
        reduced.append(whole.numel())
        shard.zero_()

    model.register_comm_hook(None, hook)
    lm_loss(model, dist.get_rank()).backward()
    assert sum(reduced) == model.get_nb_trainable_parameters()[0]
    assert all((param.grad is not None) == param.requires_grad for param in model.parameters())


@distributed(world_size=2)
def test_saving_gathers_only_the_adapter(tmp_path, monkeypatch):
    gathered, gather = [], plain_view.export

    def spy(handle, *args):
        gathered.extend(handle.names)
        return gather(handle, *args)

    monkeypatch.setattr(plain_view, "export", spy)
    FSDP(lora(llama()), auto_wrap_policy="auto").save_pretrained(tmp_path)
    assert sorted(gathered) == sorted(name for name, _ in lora(llama()).named_parameters() if "lora_" in name)


def with_biases():
    return lora(llama(attention_bias=True), bias="all")


def with_a_trained_norm():
    return lora(llama(), modules_to_save=["model.norm"])


def on_the_embedding():
    return lora(llama(tie_word_embeddings=False), target_modules=["embed_tokens", "q_proj"])


def dora():
    return lora(llama(), use_dora=True)


def p_tuning():
    config = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    return get_peft_model(llama(), config)


def added_by_transformers():
    model = llama()
    model.add_adapter(LoraConfig(r=3, init_lora_weights=False))
    return model


@pytest.mark.parametrize(
    "make", [with_biases, with_a_trained_norm, on_the_embedding, dora, p_tuning, added_by_transformers]
)
@distributed(world_size=2)
def test_other_adapters_save_what_the_plain_model_saves(make, tmp_path):
    plain, model = make(), FSDP(make(), auto_wrap_policy="auto", use_orig_params=True)
    train_both(plain, model)
    model.save_pretrained(tmp_path / "ours")
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path / "plain")
        ours, want = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "plain"))
        torch.testing.assert_close(ours, want)


@pytest.mark.parametrize(
    "make", [with_biases, with_a_trained_norm, on_the_embedding, dora, added_by_transformers]
)
@distributed(world_size=2)
def test_a_saved_adapter_loads_into_the_wrapper(make, tmp_path):
    plain, trained = make(), FSDP(make(), auto_wrap_policy="auto", use_orig_params=True)
    train_both(plain, trained)
    trained.save_pretrained(tmp_path)
    model = FSDP(make(), auto_wrap_policy="auto")
    load_pretrained(model, tmp_path)
    assert_same_params(model, plain)


@distributed(world_size=2)
def test_another_adapter_is_refused(tmp_path):
    FSDP(lora(llama(), target_modules=["q_proj"]), auto_wrap_policy="auto").save_pretrained(tmp_path)
    model = FSDP(lora(llama()), auto_wrap_policy="auto")
    with pytest.raises(ValueError, match=r"Only one of the model and .* has `.*v_proj\.lora_A"):
        load_pretrained(model, tmp_path)
    assert_same_params(model, lora(llama()), rtol=0, atol=0)


@distributed(world_size=2)
def test_disable_adapter_gives_the_base_model():
    flat = FSDP(lora(llama()), auto_wrap_policy="auto")
    with torch.no_grad(), flat.disable_adapter():
        torch.testing.assert_close(lm_loss(flat, 0), lm_loss(llama(), 0))
    plain, model = lora(llama()), FSDP(lora(llama()), auto_wrap_policy="auto", use_orig_params=True)
    with torch.no_grad(), model.disable_adapter():
        torch.testing.assert_close(lm_loss(model, 0), lm_loss(llama(), 0))
    train_both(plain, model)
    assert_same_params(model, plain)


@distributed(world_size=2)
def test_lora_starts_on_a_meta_base(tmp_path):
    llama().save_pretrained(tmp_path)
    dist.barrier()
    with torch.device("meta"):
        bases = llama(), llama()
    with pytest.raises(ValueError, match="only plain LoRA"):
        shard_pretrained(lora(bases[0]), tmp_path)
    options = {"init_lora_weights": True, "modules_to_save": ["model.norm"]}
    model = shard_pretrained(lora(bases[1], **options), tmp_path)
    torch.testing.assert_close(lm_loss(model, 0), lm_loss(llama(), 0))
    plain, state = lora(llama(), **options), model.state_dict()
    assert all(value.any() != ("lora_B" in name) for name, value in state.items())
    plain.load_state_dict(state)
    train_both(plain, model)
    assert_same_params(model, plain)


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(world_size=2)
def test_adapters_that_are_added_to_a_sharded_base_train_under_a_new_root(use_orig_params, tmp_path):
    base = llama()
    base.save_pretrained(tmp_path / "base")
    dist.barrier()
    with torch.device("meta"):
        empty = type(base)(base.config)
    sharded = shard_pretrained(empty, tmp_path / "base", use_orig_params=use_orig_params)
    plain, module = (lora(each, target_modules=["q_proj", "down_proj"]) for each in (base, sharded))
    model = FSDP(module, use_orig_params=use_orig_params)
    train_both(plain, model)
    assert_same_params(model, plain)
    prompt = {"input_ids": tokens(dist.get_rank()), "max_new_tokens": 3}
    assert torch.equal(model.generate(**prompt), plain.generate(**prompt))
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(llama(), tmp_path / "adapter")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict())
