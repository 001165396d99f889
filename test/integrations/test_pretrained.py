"""Starting from pretrained safetensors on the meta device, against `from_pretrained`."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import assert_same_params
from hugging_face import REAL_MODELS, auto_class, downloaded, gpt2, llama, lm_loss, t5, tokens
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, LlamaForSequenceClassification, MixtralConfig, MixtralForCausalLM

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.integrations import load_pretrained, shard_pretrained
from fsdp_flat.integrations.tensor_files import read_headers
from fsdp_flat.testing import distributed, run


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


def empty(folder, **options):
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, **options)


def edit(folder, change):
    if dist.get_rank() == 0:
        tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    dist.barrier()


def mixtral():
    """Its checkpoints hold each expert apart, while the model stacks them."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_local_experts": 11}
    torch.manual_seed(0)
    return MixtralForCausalLM(
        MixtralConfig(vocab_size=61, num_attention_heads=2, num_key_value_heads=2, **sizes)
    )


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize("make", [gpt2, llama, t5, mixtral])
@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(world_size=3)
def test_a_meta_model_starts_from_an_index_of_files(make, use_orig_params, tmp_path):
    plain = make()
    folder = saved(plain, tmp_path, max_shard_size="8KB")
    model = shard_pretrained(empty(folder), folder, use_orig_params=use_orig_params)
    assert_same_params(model, plain, rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(lm_loss(model, 0), lm_loss(plain, 0))


@pytest.mark.parametrize("name", REAL_MODELS)
def test_each_rank_reads_only_its_bytes_of_a_real_model(name):
    folder = downloaded(name)
    if not Path("/proc/self/io").exists():
        pytest.skip("the system does not count the bytes that a process reads")

    def start():
        module, before = empty(folder, dtype=torch.float32).eval(), bytes_read()
        model = shard_pretrained(module, folder)
        share = (bytes_read() - before) / Path(folder, "model.safetensors").stat().st_size
        plain = type(module).from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            torch.testing.assert_close(lm_loss(model, dist.get_rank()), lm_loss(plain, dist.get_rank()))
        assert model.generation_config.eos_token_id == plain.generation_config.eos_token_id
        return share

    assert all(0.4 < share < 0.55 for share in run(start, world_size=2))


@distributed(world_size=2)
def test_weights_are_cast_to_the_models_dtype(tmp_path):
    folder = saved(llama(), tmp_path)
    model = shard_pretrained(empty(folder, dtype=torch.bfloat16), folder)
    assert_same_params(model, llama().bfloat16(), rtol=0, atol=0)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


@distributed(world_size=2)
def test_a_checkpoint_of_the_bare_model_gets_the_prefix(tmp_path):
    plain = gpt2()
    assert_same_params(shard_pretrained(empty(saved(plain.transformer, tmp_path)), tmp_path), plain)


@distributed(world_size=2)
def test_a_tie_is_undone_where_the_checkpoint_has_two_weights(tmp_path):
    folder = saved(llama(), tmp_path)
    edit(folder, lambda state: state | {"lm_head.weight": state["model.embed_tokens.weight"] + 1})
    module = empty(folder)
    assert_same_params(shard_pretrained(module, folder), type(module).from_pretrained(folder))
    tied = FSDP(llama(), auto_wrap_policy="auto")
    with pytest.raises(ValueError, match="are tied in the model but differ in the checkpoint"):
        load_pretrained(tied, folder)


@distributed(world_size=2)
def test_a_new_head_needs_strict_false_and_is_the_same_on_all_ranks(tmp_path):
    folder = saved(llama(), tmp_path)
    with torch.device("meta"):
        module = LlamaForSequenceClassification(llama().config)
    with pytest.raises(ValueError, match=r"lacks 1 of the model's tensors, such as `score\.weight`"):
        shard_pretrained(module, folder)
    torch.manual_seed(dist.get_rank())
    model = shard_pretrained(module, folder, strict=False)
    state = model.state_dict()
    assert 0.1 < state.pop("score.weight").std() < 0.3
    torch.testing.assert_close(state, {f"model.{k}": v for k, v in llama().model.state_dict().items()})
    assert model(tokens(0)).logits.isfinite().all()


@distributed(world_size=2)
def test_a_buffer_that_nothing_fills_is_refused(tmp_path):
    module = empty(saved(llama(), tmp_path))
    module.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="`table` is not in the checkpoint"):
        shard_pretrained(module, tmp_path)


@distributed(world_size=2)
def test_layers_that_the_model_lacks_get_a_warning(tmp_path):
    folder = saved(llama(), tmp_path)
    with pytest.warns(
        UserWarning, match=r"no place for 9 tensors of the checkpoint, such as `model\.layers\.1"
    ):
        shard_pretrained(llama(num_hidden_layers=1), folder)


@distributed(world_size=2)
def test_a_bad_checkpoint_is_refused_on_every_rank_and_changes_nothing(tmp_path):
    model = FSDP(llama(), auto_wrap_policy="auto")
    with pytest.raises(ValueError, match=r"down_proj\.weight` has shape \(16, 8\) in the checkpoint"):
        load_pretrained(model, saved(llama(intermediate_size=8), tmp_path / "narrow"))
    good = saved(llama(initializer_range=1.0), tmp_path / "good")
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        load_pretrained(model, tmp_path / "absent" if dist.get_rank() else good)
    with pytest.raises(FileNotFoundError, match=r"holds neither model\.safetensors nor"):
        load_pretrained(model, tmp_path)
    short = tmp_path / f"short{dist.get_rank()}"
    short.mkdir()
    (short / "model.safetensors").write_bytes((good / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(ValueError, match="does not hold all bytes of"):
        load_pretrained(model, short)
    assert_same_params(model, llama(), rtol=0, atol=0)
    load_pretrained(model, good)
    assert_same_params(model, llama(initializer_range=1.0), rtol=0, atol=0)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    shape=st.lists(st.integers(1, 5), max_size=3),
    dtype=st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float16, torch.float64]),
    data=st.data(),
)
def test_any_range_of_a_file_reads_as_safetensors_wrote_it(tmp_path_factory, shape, dtype, data):
    tensor = (torch.arange(torch.Size(shape).numel()) % 7).view(shape).to(dtype)
    path = tmp_path_factory.mktemp("range") / "model.safetensors"
    save_file({"before": torch.ones(3), "tensor": tensor}, path)
    start = data.draw(st.integers(0, tensor.numel() - 1))
    stop = data.draw(st.integers(start + 1, tensor.numel()))
    stored = read_headers(path)["tensor"]
    assert stored.shape == tensor.shape
    torch.testing.assert_close(torch.cat(list(stored.chunks(start, stop))), tensor.view(-1)[start:stop])


@distributed
def test_ignored_modules_and_compiled_blocks_get_their_weights(tmp_path):
    plain = llama()
    folder = saved(plain, tmp_path)
    module = empty(folder)
    layers = module.model.layers
    layers[1] = torch.compile(layers[1], backend="eager")
    model = shard_pretrained(module, folder, ignored_modules=[layers[0].mlp])
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(lm_loss(model, 0), lm_loss(plain, 0))

    layers[0].mlp.to("meta")
    with pytest.raises(ValueError, match="no memory to load into"):
        load_pretrained(model, folder)
