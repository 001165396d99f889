"""Small models and helpers that the test files share.

Sizes are odd, so that shards need padding and parameters straddle ranks. Every model maps `batch()` to
a tensor, so `loss` fits them all.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardingStrategy
from fsdp_flat.testing import plain_backward
from fsdp_flat.wrap import ModuleWrapPolicy

WIDTH = 7
TRANSPORTS = ["shm", "p2p", "collective"]
STRATEGIES = [ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD]
both_modes = pytest.mark.parametrize("use_orig_params", [False, True], ids=["flat", "orig"])


class Block(nn.Module):
    """What `shard` makes a unit of."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 11)
        self.down = nn.Linear(11, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Blocks between two layers that stay in the root unit."""

    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class TiedNet(Net):
    """Has a tie inside a unit, one between two blocks, and one between a block and the root."""

    def __init__(self):
        super().__init__()
        first, second, third = self.blocks
        first.down.bias = first.norm.bias
        second.up.weight = first.up.weight
        third.down.bias = self.stem.bias


class MixedNet(Net):
    """Has frozen, float64, integer, scalar and empty parameters, a frozen unit and a buffer."""

    def __init__(self):
        super().__init__()
        self.stem.bias.requires_grad_(False)
        self.blocks[0].up.requires_grad_(False)
        self.blocks[1].requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.shift = nn.Parameter(torch.randn(3, dtype=torch.float64))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, x):
        out = super().forward(x[:, self.order] + self.offset) * self.gain
        return out + self.shift.to(out.dtype) + self.nothing.sum()


def batch(rank=None, step=0, dtype=torch.float32):
    """A rank's input for a step; by default the calling rank's."""
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1000 * step + rank)).to(dtype)


def loss(model, rank=None, step=0):
    """Fits `assert_matches_plain`."""
    return model(batch(rank, step)).float().square().mean()


def seeded(make=Net):
    """The same weights in every call, on every rank."""
    torch.manual_seed(0)
    return make()


def shard(module, **options):
    """Wrap `module`, with each `Block` as a unit."""
    return FSDP(module, **{"auto_wrap_policy": ModuleWrapPolicy([Block]), **options})


def pair(make=Net, **options):
    """A plain model, and a sharded one with the same weights."""
    return seeded(make), shard(seeded(make), **options)


def backward_both(plain, model, step=0, loss=loss):
    """Give the sharded model this rank's batch, and the plain model every rank's."""
    plain_backward(plain, lambda rank: loss(plain, rank, step).backward())
    loss(model, dist.get_rank(), step).backward()


def local(tensor):
    """This rank's piece of a sharded tensor, or a plain one as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _named_params(model):
    return [(name.replace("_checkpoint_wrapped_module.", ""), p) for name, p in model.named_parameters()]


def whole_params(model):
    """Copies of the whole parameters of a plain or sharded model, by name. All ranks must call it."""
    with FSDP.summon_full_params(model, writeback=False):
        return {name: param.detach().clone() for name, param in _named_params(model)}


def whole_grads(model):
    """Copies of the whole gradients that exist, by name. All ranks must call it."""
    with FSDP.summon_full_params(model, writeback=False, with_grads=True):
        return {name: p.grad.clone() for name, p in _named_params(model) if p.grad is not None}


def assert_same_params(model, plain, **tolerances):
    torch.testing.assert_close(whole_params(model), whole_params(plain), **tolerances)


def assert_same_grads(model, plain, **tolerances):
    torch.testing.assert_close(whole_grads(model), whole_grads(plain), **tolerances)


def net_with(forward=None, block=None):
    """A `Net` with another forward, or another forward for its blocks."""

    def make():
        net = type("Variant", (Net,), {"forward": forward or Net.forward})()
        for each in net.blocks if block else ():
            each.__class__ = type("Variant", (Block,), {"forward": block})
        return net

    return make


def net_of(kind):
    net = Net()
    for block in net.blocks:
        block.__class__ = kind
    return net


def predict(model):
    with torch.no_grad():
        return model(batch(step=9))
