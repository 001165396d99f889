"""Training scripts that strain the order of streams, for simulated streams and for real ones.

Each takes a model and its optimizer, and runs on the plain model too. None reads a result in its steps:
that would make the host wait, and hide races.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from common import Net, batch, loss
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_flat import BackwardPrefetch, MixedPrecision
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.optim import step_in_backward
from fsdp_flat.testing import plain_backward

OPTIONS = [
    {"use_orig_params": True},
    {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32), "forward_prefetch": True},
    {"backward_prefetch": BackwardPrefetch.BACKWARD_POST, "limit_all_gathers": False},
    {"mixed_precision": MixedPrecision(torch.bfloat16), "use_orig_params": True},
    {"backward_prefetch": None},
]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def backward(model, step):
    if isinstance(model, FSDP):
        loss(model, dist.get_rank(), step).backward()
    else:
        plain_backward(model, lambda rank: loss(model, rank, step).backward())


@torch.no_grad()
def decay(model):
    """Write every shard, as the optimizer does only where there is a gradient."""
    for param in model.parameters():
        param.mul_(0.9)


def train(model, optimizer):
    for step in range(3):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step > 0)


def accumulate(model, optimizer):
    for step in 0, 3:
        backward(model, step)
        with getattr(model, "no_sync", contextlib.nullcontext)() if step else contextlib.nullcontext():
            backward(model, step + 1)
        backward(model, step + 2)
        optimizer.step()
        optimizer.zero_grad()


def clip_and_inspect(model, optimizer):
    for step in range(2):
        backward(model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        with FSDP.summon_full_params(model, with_grads=True), torch.no_grad():
            model.head.weight.mul_(0.5)
        optimizer.zero_grad()
        model.load_state_dict(model.state_dict())


def evaluate_and_decay(model, optimizer):
    for step in range(2):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(batch())
        decay(model)


def fail(*_):
    raise ArithmeticError


def fail_in_backward(module, args, output):
    output.register_hook(fail)


def recover(model, optimizer):
    for step, hook in enumerate([fail, fail_in_backward]):
        backward(model, step)
        with model.blocks[1].up.register_forward_hook(hook), pytest.raises(ArithmeticError):
            loss(model).backward()
        optimizer.zero_grad()
        optimizer.step()
        decay(model)
    train(model, optimizer)


def recover_in_place(model, optimizer):
    """Zeroes gradients that the failed backward was still adding to."""
    backward(model, 0)
    with model.blocks[0].up.register_forward_hook(fail_in_backward), pytest.raises(ArithmeticError):
        loss(model).backward()
    optimizer.zero_grad(set_to_none=False)
    train(model, optimizer)


def hooked(model, optimizer):
    def average(state, grad, output=None):
        dist.all_reduce(grad.div_(dist.get_world_size()))
        if output is not None:
            output.copy_(grad.chunk(dist.get_world_size())[dist.get_rank()])

    if isinstance(model, FSDP):
        model.register_comm_hook(None, average)
    accumulate(model, optimizer)


def update_in_backward(model, optimizer):
    if isinstance(model, FSDP):
        step_in_backward(model, optimizer)
    train(model, optimizer)


def rest_between_phases(model, optimizer):
    for rest in "offload", "unshard":
        backward(model, 0)
        optimizer.step()
        optimizer.zero_grad()
        if isinstance(model, FSDP):
            getattr(model, rest)()
        with torch.no_grad():
            model(batch())
    train(model, optimizer)


def read_a_kept_view(model, optimizer):
    """The program reads a view of a weight of the root, whose memory the very next gather fills again."""
    kept = []

    def keep(module, args):
        kept.append(module.weight.detach())

    with model.stem.register_forward_pre_hook(keep), torch.no_grad():
        model(batch())
    for _ in range(2):
        with torch.no_grad():
            model(batch())
            kept[0].sum()
    train(model, optimizer)


def skip_blocks(model, optimizer):
    """Units drop out, so forward and the recomputation both prefetch one that does not run."""
    for step, order in enumerate([(0, 1, 2), (1, 2), (0, 1, 2), (0, 1)]):
        model.order[:] = order
        backward(model, step)
        decay(model)
        optimizer.step()
        optimizer.zero_grad()


class Recomputed(Net):
    def __init__(self):
        super().__init__()
        self.order = [0, 1, 2]

    def forward(self, x):
        x = self.stem(x)
        for index in self.order:
            x = checkpoint(self.blocks[index], x, use_reentrant=True)
        return self.head(x)


class Tapering(Net):
    """Each unit is a little larger than the one after it, so backward outgrows the pool's buffers."""

    def __init__(self):
        super().__init__(depth=5)
        for index, block in enumerate(self.blocks):
            block.up, block.down = nn.Linear(7, 40 - 5 * index), nn.Linear(40 - 5 * index, 7)
