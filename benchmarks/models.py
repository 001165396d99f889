"""The benchmarks' workloads. To add one, put an entry in ``MODELS``."""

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
    unit_classes: tuple[type[nn.Module], ...]
    param_dtype: torch.dtype | None = None  # What to compute in. The optimizer always works in fp32.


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


def gpt(
    layers: int, width: int, vocabulary: int, tokens: int, param_dtype: torch.dtype | None = None
) -> Workload:
    def batch(generator: torch.Generator) -> Batch:
        text = torch.randint(vocabulary, (1, tokens + 1), generator=generator)
        return text[:, :-1], text[:, 1:]

    description = f"GPT, {layers} layers, width {width}, vocabulary {vocabulary}, {tokens} tokens a rank"
    if param_dtype is not None:
        description += f", {str(param_dtype).removeprefix('torch.')} parameters"
    return Workload(
        description, partial(GPT, layers, width, vocabulary, tokens), batch, (Block,), param_dtype
    )


MODELS: dict[str, Workload] = {
    "gpt-48x64": gpt(layers=48, width=64, vocabulary=256, tokens=32),
    "gpt-12x512": gpt(layers=12, width=512, vocabulary=4096, tokens=128),
    "gpt-12x512-bf16": gpt(layers=12, width=512, vocabulary=4096, tokens=128, param_dtype=torch.bfloat16),
    # For checking the benchmark itself in seconds.
    "gpt-tiny": gpt(layers=2, width=32, vocabulary=64, tokens=16),
}
DEFAULT_MODELS = ["gpt-48x64", "gpt-12x512", "gpt-12x512-bf16"]
