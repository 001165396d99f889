"""The benchmarks' workloads. To add one, put an entry in ``MODELS``.

None has a ReLU, with which rounding alone soon moves the loss by more than contenders may differ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

Batch = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Workload:
    """A model whose ``forward(*batch)`` returns the loss, and how to shard and feed it."""

    description: str
    build: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], Batch]  # One rank's data for a step.
    units: tuple[str, ...]  # The names of the classes that are units.
    param_dtype: torch.dtype | None = None  # What to compute in. The optimizer always works in fp32.
    partly_frozen: bool = False  # FSDP1 can then run only with use_orig_params.

    def unit_classes(self, model: nn.Module) -> tuple[type[nn.Module], ...]:
        return tuple({type(module) for module in model.modules() if type(module).__name__ in self.units})


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads=max(4, width // 64)) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.tokens(inputs) + self.positions(torch.arange(inputs.size(1), device=inputs.device))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.narrow = nn.Linear(base.in_features, rank, bias=False)
        self.widen = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.widen(self.narrow(x))


def with_adapters(model: GPT) -> GPT:
    model.requires_grad_(False)
    for block in model.blocks:
        block.qkv, block.projection = LoRA(block.qkv), LoRA(block.projection)
    return model


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.first_norm = nn.BatchNorm2d(channels)
        self.second = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.second_norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.silu(x + self.second_norm(self.second(F.silu(self.first_norm(self.first(x))))))


class ConvNet(nn.Module):
    def __init__(self, units: int = 20, channels: int = 32) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(*(Residual(channels) for _ in range(units)))
        self.head = nn.Linear(channels, 10)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)


class EncoderDecoder(nn.Module):
    def __init__(self, layers: int = 6, width: int = 256, vocabulary: int = 2048) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.body = nn.Transformer(width, 4, layers, layers, 4 * width, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        decoded = self.body(self.tokens(source), self.tokens(source.flip(1)))
        return F.cross_entropy(self.head(decoded).flatten(0, 1), target.flatten())


class Llama(nn.Module):
    """transformers' Llama with SmolLM2-135M's layers, but 12 of them and a smaller vocabulary."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"vocab_size": 8192, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12}
        config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
        self.model = LlamaForCausalLM(config)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(inputs, use_cache=False).logits.flatten(0, 1), targets.flatten())


class T5(nn.Module):
    def __init__(self) -> None:
        from transformers import T5Config, T5ForConditionalGeneration

        super().__init__()
        sizes = {"vocab_size": 4096, "d_model": 256, "d_ff": 1024, "num_layers": 4, "num_heads": 4}
        config = T5Config(**sizes, dropout_rate=0.0, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
        self.model = T5ForConditionalGeneration(config)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.model(inputs, labels=targets.contiguous()).loss


class MLP(nn.Module):
    """So few rows that moving the gradients counts for as much as it can."""

    def __init__(self, layers: int = 6, width: int = 2048) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def text(vocabulary: int, tokens: int, generator: torch.Generator) -> Batch:
    drawn = torch.randint(vocabulary, (1, tokens + 1), generator=generator)
    return drawn[:, :-1], drawn[:, 1:]


def images(generator: torch.Generator) -> Batch:
    return torch.randn(4, 3, 32, 32, generator=generator), torch.randint(10, (4,), generator=generator)


def gpt(
    layers: int, width: int, vocabulary: int, tokens: int, param_dtype: torch.dtype | None = None
) -> Workload:
    batch = partial(text, vocabulary, tokens)
    description = f"GPT, {layers} layers, width {width}, vocabulary {vocabulary}, {tokens} tokens a rank"
    if param_dtype is not None:
        description += f", {str(param_dtype).removeprefix('torch.')} parameters"
    return Workload(
        description, partial(GPT, layers, width, vocabulary, tokens), batch, ("Block",), param_dtype
    )


MODELS: dict[str, Workload] = {
    "gpt-48x64": gpt(layers=48, width=64, vocabulary=256, tokens=32),
    "gpt-12x512": gpt(layers=12, width=512, vocabulary=4096, tokens=128),
    "gpt-12x512-bf16": gpt(layers=12, width=512, vocabulary=4096, tokens=128, param_dtype=torch.bfloat16),
    "gpt-12x512-long": gpt(layers=12, width=512, vocabulary=4096, tokens=1024),
    "gpt-odd": gpt(layers=7, width=335, vocabulary=1009, tokens=61),
    "convnet": Workload(
        "Convolutional net, 20 units of 32 channels, 4 images a rank", ConvNet, images, ("Residual",)
    ),
    "lora": Workload(
        "LoRA of rank 8 on a frozen 12 x 512 GPT (42M), 32 tokens a rank",
        lambda: with_adapters(GPT(12, 512, 4096, 32)),
        partial(text, 4096, 32),
        ("Block",),
        partly_frozen=True,
    ),
    "encoder-decoder": Workload(
        "nn.Transformer, 6 + 6 layers, width 256, 64 tokens a rank",
        EncoderDecoder,
        partial(text, 2048, 64),
        ("TransformerEncoderLayer", "TransformerDecoderLayer"),
    ),
    "llama": Workload(
        "Llama from transformers, 12 layers, width 576, tied head, 128 tokens a rank",
        Llama,
        partial(text, 8192, 128),
        ("LlamaDecoderLayer",),
    ),
    "t5": Workload(
        "T5 from transformers, 4 + 4 layers, width 256, 64 tokens a rank",
        T5,
        partial(text, 4096, 64),
        ("T5Block",),
    ),
    "mlp": Workload(
        "MLP, 6 layers, width 2048, 32 rows a rank",
        MLP,
        lambda generator: (torch.randn(32, 2048, generator=generator),),
        ("Linear",),
    ),
    # For memory, and for growth: "gpt-120x160" and "gpt-12x512" are each ten times "gpt-12x160".
    "gpt-16x1024": gpt(layers=16, width=1024, vocabulary=4096, tokens=128),
    "gpt-12x160": gpt(layers=12, width=160, vocabulary=256, tokens=128),
    "gpt-120x160": gpt(layers=120, width=160, vocabulary=256, tokens=128),
    # For checking the benchmark itself in seconds.
    "gpt-tiny": gpt(layers=2, width=32, vocabulary=64, tokens=16),
}
DEFAULT_MODELS = ["gpt-48x64", "gpt-12x512", "gpt-12x512-bf16"]
