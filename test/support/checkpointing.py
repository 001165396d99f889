"""What the checkpoint tests share."""

import io

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp  # noqa: F401  (once, before the ranks are forked)
import torch.distributed.checkpoint.state_dict
from common import loss, seeded, shard

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import plain_backward


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, steps=(0, 1)):
    """A sharded model on this rank's batches, or a plain one on all ranks'."""
    for step in steps:
        optimizer.zero_grad()
        if FSDP.fsdp_modules(model):
            loss(model, dist.get_rank(), step).backward()
        else:
            plain_backward(model, lambda rank, step=step: loss(model, rank, step).backward())
        optimizer.step()
    return model, optimizer


def trained(make, make_optimizer=adamw, **options):
    model = shard(seeded(make), **options)
    return train(model, make_optimizer(model))


def trained_plain(make, make_optimizer=adamw):
    model = seeded(make)
    return train(model, make_optimizer(model))


def other(make):
    """A model with other weights than `seeded` gives."""
    torch.manual_seed(1)
    return make()


def fresh(make, make_optimizer=adamw, **options):
    model = shard(other(make), **options)
    return model, make_optimizer(model)


def by_name(plain, optimizer):
    """A plain optimizer's state, as `optim_state_dict` should give it."""
    names = {param: name for name, param in plain.named_parameters()}
    return {
        "state": {names[param]: state for param, state in optimizer.state.items()},
        "param_groups": [{**g, "params": [names[p] for p in g["params"]]} for g in optimizer.param_groups],
    }


def snapshot(model, optimizer):
    """Whole copies of the weights and of the optimizer's state."""
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    return weights, FSDP.optim_state_dict(model, optimizer)


def assert_same_optim_state(got, want, **tolerances):
    def groups(state):
        return [{**group, "params": sorted(group["params"])} for group in state["param_groups"]]

    torch.testing.assert_close(got["state"], want["state"], **tolerances)
    assert groups(got) == groups(want), (groups(got), groups(want))


def assert_same_snapshot(got, want):
    torch.testing.assert_close(got[0], dict(want[0]), rtol=0, atol=0)
    assert_same_optim_state(got[1], want[1], rtol=0, atol=0)


def assert_resumes(first, second):
    """Two models and optimizers are equal now and after more steps, bit for bit."""
    assert_same_snapshot(snapshot(*second), snapshot(*first))
    assert_same_snapshot(snapshot(*train(*second, [2, 3])), snapshot(*train(*first, [2, 3])))


def through_a_file(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)
