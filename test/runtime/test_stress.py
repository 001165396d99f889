"""Long runs, many models, many units, and ranks that run at random speeds."""

import cProfile
import gc
import os
import pstats
import random
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, WIDTH, Block, Net, batch, loss, shard
from replica import ORIG, backward, no_sync, same_script, train
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed


def resources():
    gc.collect()
    return {
        "MB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "objects": len(gc.get_objects()),
    }


def assert_no_growth(work, warm_up, count, megabytes):
    gc.freeze()  # so that a collection does not walk all of torch
    work(warm_up)
    before = resources()
    work(count)
    grown = {kind: now - before[kind] for kind, now in resources().items()}
    limits = {"MB": megabytes, "mappings": 20, "descriptors": 1, "threads": 1, "objects": count}
    assert all(grown[kind] < limit for kind, limit in limits.items()), grown


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_500_steps_leak_nothing(transport):
    model = shard(nn.Sequential(Block()), transport=transport, use_orig_params=True)
    optimizer = torch.optim.Adam(model.parameters())

    def steps(count):
        for step in range(count):
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
            if step % 20 == 0:
                model(batch())  # a dropped graph
                model.state_dict()
                with pytest.raises(RuntimeError):
                    model(torch.ones(1))

    assert_no_growth(steps, 20, 500, megabytes=5)


@pytest.mark.parametrize(("transport", "orig"), [("shm", False), ("p2p", True)])
@distributed
def test_100_models_leak_nothing(transport, orig):
    def models(count):
        for _ in range(count):
            net = nn.Sequential(nn.Linear(WIDTH, 2**14), nn.Linear(2**14, WIDTH), Block())  # 1 MB
            model = shard(net, transport=transport, use_orig_params=orig)
            backward(model, 0)
            torch.optim.Adam(model.parameters()).step()
            net.kept = loss(model)  # a graph that the model itself holds
            gc.collect()

    assert_no_growth(models, 10, 100, megabytes=20)


@distributed
def test_work_grows_in_proportion_to_the_units():
    """Counts calls, which unlike seconds do not depend on what else the machine does."""

    def calls(depth):
        net = nn.Sequential(*(nn.PReLU() for _ in range(depth)))
        with cProfile.Profile() as profile:
            model = FSDP(net, auto_wrap_policy=lambda module, recurse, nonwrapped_numel: True)
            backward(model, 0)
            torch.optim.SGD(model.parameters()).step()
        assert len(FSDP.fsdp_modules(model)) == depth + 1
        return pstats.Stats(profile).total_calls

    calls(1)
    before = resources()
    assert calls(500) < 11 * calls(50)
    assert resources()["mappings"] - before["mappings"] < 100


@distributed(world_size=3)
def test_random_sleeps_change_nothing():
    dice = random.Random(dist.get_rank())

    def nap(*_):
        time.sleep(dice.choice([0, 0, 0, 0.003]))

    def hook(_, __, out):
        nap()
        if out.requires_grad:
            out.register_hook(nap)

    def work(model, step):
        with no_sync(model):
            backward(model, step + 50)
        backward(model, step)
        with torch.no_grad():
            seen = model(batch())
        for param in model.parameters():  # at once, while other ranks may still be evaluating
            param.data.mul_(0.9)
        nap()
        return seen

    def script(model):
        for module in model.modules() if isinstance(model, FSDP) else ():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(hook)
        return train(model, work, 8)

    same_script(script, modes=ORIG, forward_prefetch=True)


@pytest.mark.parametrize("enabled", [True, False])
@distributed
def test_wrapping_and_a_first_backward_leave_the_garbage_collector_as_it_was(enabled):
    gc.enable() if enabled else gc.disable()
    with pytest.raises(TypeError):
        shard(Net(), mixed_precision="bf16")
    assert gc.isenabled() == enabled
    loss(shard(Net())).backward()
    assert gc.isenabled() == enabled


@distributed
def test_a_dropped_optimizer_goes_at_once_after_its_last_step():
    model = shard(Net())
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer=optimizer)
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None
