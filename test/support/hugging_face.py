"""Small models of real architectures, and the real models, for the tests of the integrations.

Ranks are forked, so whatever is imported here is imported once.
"""

import functools

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

VOCABULARY = 61
REAL_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
# What torchrun would add. The ranks have their process group already, so nothing connects to the address.
LAUNCHED = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test"}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def gpt2():
    config = GPT2Config(
        n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **_TOKENS
    )
    torch.manual_seed(0)
    return GPT2LMHeadModel(config)


def llama(**changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        **_TOKENS | sizes | {"tie_word_embeddings": True, "initializer_range": 0.2} | changes
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)


def t5():
    config = T5Config(
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        dropout_rate=0,
        decoder_start_token_id=0,
        **_TOKENS,
    )
    torch.manual_seed(0)
    return T5ForConditionalGeneration(config)


def tokens(rank, step=0, length=7):
    return torch.randint(
        2, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(100 * step + rank)
    )


def lm_loss(model, rank, step=0):
    return model(input_ids=tokens(rank, step), labels=tokens(rank, step)).loss


def dataset(size):
    return [{"input_ids": tokens(index)[0], "labels": tokens(index)[0]} for index in range(size)]


def auto_class(config):
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


@functools.cache
def downloaded(name):
    """The model's folder. Skips the test if it is not cached and the hub cannot be reached."""
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
