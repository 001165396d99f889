"""Models of transformers on the wrapper: training, generating and saving."""

import os

import pytest
import torch
import torch.distributed as dist
from common import assert_same_params, backward_both
from hugging_face import REAL_MODELS, auto_class, downloaded, gpt2, llama, lm_loss, t5, tokens
from transformers import AutoConfig
from transformers.trainer_pt_utils import get_parameter_names

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardedError, ShardingStrategy
from fsdp_flat.testing import distributed, run

architectures = pytest.mark.parametrize("make", [gpt2, llama, t5])


def decay_matrices(model):
    params = list(model.parameters())
    groups = [
        {"params": [p for p in params if p.ndim >= 2], "weight_decay": 0.5},
        {"params": [p for p in params if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


@architectures
@pytest.mark.parametrize("reentrant", [False, True])
@distributed(world_size=3)
def test_fine_tuning_with_ties_checkpointing_and_decay_by_ndim(make, reentrant):
    plain, model = make(), FSDP(make(), auto_wrap_policy="auto", use_orig_params=True)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    optimizers = decay_matrices(plain), decay_matrices(model)
    for step in range(3):
        backward_both(plain, model, step, lm_loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_params(model, plain)
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("name", "block", "count"),
    list(zip(REAL_MODELS, ["GPT2Block", "LlamaDecoderLayer", "T5Block"], [6, 30, 12], strict=True)),
)
def test_auto_policy_finds_the_blocks_of_real_models(name, block, count):
    config = AutoConfig.from_pretrained(downloaded(name))

    def units():
        with torch.device("meta"):
            module = auto_class(config).from_config(config)
        empty = lambda each: each.to_empty(device="cpu", recurse=False)  # noqa: E731
        model = FSDP(module, auto_wrap_policy="auto", param_init_fn=empty)
        return [type(unit.module).__name__ for unit in FSDP.fsdp_modules(model)[1:]]

    assert run(units, world_size=1) == [[block] * count]


@architectures
@pytest.mark.parametrize("transport", ["shm", "p2p", "collective"])
@distributed(world_size=2)
def test_generate_on_the_wrapper_with_a_different_length_on_each_rank(make, transport):
    rank, plain = dist.get_rank(), make().eval()
    model = FSDP(make().eval(), auto_wrap_policy="auto", transport=transport)
    for beams in 1, 2:
        options = {"max_new_tokens": 2 + 3 * rank, "min_new_tokens": 2 + 3 * rank, "num_beams": beams}
        prompt = tokens(rank, length=4 + rank)
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    torch.testing.assert_close(lm_loss(model, rank), lm_loss(plain, rank))


@architectures
@distributed(world_size=2)
def test_generate_inside_summon_needs_no_other_rank(make):
    rank, plain, model = dist.get_rank(), make().eval(), FSDP(make().eval(), auto_wrap_policy="auto")
    with FSDP.summon_full_params(model, writeback=False):
        for length in range(2, 3 + 2 * rank):
            want = plain.generate(tokens(rank), max_new_tokens=length)
            assert torch.equal(model.generate(tokens(rank), max_new_tokens=length), want)
            assert torch.equal(model.module.generate(tokens(rank), max_new_tokens=length), want)


@distributed(world_size=3)
def test_a_model_on_some_ranks_generates_and_saves_without_the_others(tmp_path):
    rank, group = dist.get_rank(), dist.new_group([1, 2])
    if rank:
        plain, model = llama(), FSDP(llama(), group, auto_wrap_policy="auto")
        want = plain.generate(tokens(rank), max_new_tokens=2 * rank)
        assert torch.equal(model.generate(tokens(rank), max_new_tokens=2 * rank), want)
        model.save_pretrained(tmp_path)
        torch.testing.assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())


@architectures
@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(world_size=2)
def test_save_pretrained_writes_the_plain_models_folder(make, use_orig_params, tmp_path):
    plain, model = make(), FSDP(make(), auto_wrap_policy="auto", use_orig_params=use_orig_params)
    model.save_pretrained(tmp_path / "ours", max_shard_size="8KB")
    ours = {file.name: file.read_bytes() for file in (tmp_path / "ours").iterdir()}  # whole on every rank
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path / "plain", max_shard_size="8KB")
        assert ours == {file.name: file.read_bytes() for file in (tmp_path / "plain").iterdir()}
    assert "model.safetensors.index.json" in ours
    torch.testing.assert_close(lm_loss(model, 0), lm_loss(plain, 0))


@distributed(world_size=4)
def test_save_pretrained_under_hybrid_sharding_waits_for_the_one_writer(tmp_path):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    model = FSDP(llama(), None, ShardingStrategy.HYBRID_SHARD, auto_wrap_policy="auto", device_mesh=mesh)
    model.save_pretrained(tmp_path / "shared")
    assert (tmp_path / "shared" / "model.safetensors").is_file()
    model.save_pretrained(tmp_path / f"rank{dist.get_rank()}")
    assert sorted(os.listdir(tmp_path)) == ["rank0", "shared"]


@distributed(world_size=2)
def test_one_rank_saves_alone_when_it_has_the_weights(tmp_path):
    plain, model = llama(), FSDP(llama(), auto_wrap_policy="auto")
    state = model.state_dict()
    with FSDP.summon_full_params(model, writeback=False, rank0_only=True):
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path / "summoned")
        model.save_pretrained(tmp_path / "by all")
        dist.barrier()
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path / "given", state_dict=state)
        for folder in "summoned", "by all", "given":
            loaded = type(plain).from_pretrained(tmp_path / folder)
            torch.testing.assert_close(loaded.state_dict(), plain.state_dict())


@distributed(world_size=2)
def test_a_failed_write_raises_on_every_rank_and_the_model_trains_on(tmp_path):
    (tmp_path / "file").touch()
    model = FSDP(llama(), auto_wrap_policy="auto")
    with pytest.raises(FileExistsError, match="File exists"):
        model.save_pretrained(tmp_path / "file")
    torch.testing.assert_close(lm_loss(model, 0), lm_loss(llama(), 0))


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(world_size=2)
def test_num_parameters_counts_the_whole_model_on_one_rank_alone(use_orig_params):
    model = FSDP(llama(), auto_wrap_policy="auto", use_orig_params=use_orig_params)
    if dist.get_rank() == 1:
        assert model.num_parameters(exclude_embeddings=True) == llama().num_parameters(
            exclude_embeddings=True
        )


@distributed
def test_names_for_weight_decay_are_right_before_wrapping_and_refused_after():
    module = llama()
    names = get_parameter_names(module, [])
    model = FSDP(module, auto_wrap_policy="auto", use_orig_params=True)
    assert {name for name, _ in model.named_parameters()} <= set(names)
    with pytest.raises(ShardedError, match="Call it before wrapping"):
        get_parameter_names(model, [])
    paths = [f"model.{name}" for name, _ in model.named_children()]  # which other tools may still build
    assert paths == ["model._fsdp_wrapped_module"]
    assert {name for name, _ in model.named_parameters()} <= set(names)
    assert "forward" in dir(model)
