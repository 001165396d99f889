"""What each rank runs in `test_hosts.py`. It tells the test of its progress with files in a folder."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from common import Net, assert_same_params, loss, seeded, shard

import fsdp_flat
from fsdp_flat import ShardingStrategy
from fsdp_flat.errors import RankLostError
from fsdp_flat.testing import assert_matches_plain, plain_backward

STEPS, SAVED_STEPS = 5, 2
folder = Path(sys.argv[1])


def report(name, value):
    draft = folder / f"draft{dist.get_rank()}"
    draft.write_text(json.dumps(value))
    draft.rename(folder / f"{name}.{dist.get_rank()}")


def compare_strategies():
    def transport_of(strategy):
        assert_matches_plain(Net, loss, wrap=lambda module: shard(module, sharding_strategy=strategy))
        model = shard(Net(), sharding_strategy=strategy)
        return [model.transport, dist.get_process_group_ranks(model.process_group)]

    with mock.patch.dict(os.environ):
        del os.environ["GLOO_SOCKET_IFNAME"]  # as under NCCL, where the side channel goes by MASTER_ADDR
        full = transport_of(ShardingStrategy.FULL_SHARD)
    report("transports", {"full": full, "hybrid": transport_of(ShardingStrategy.HYBRID_SHARD)})


def train(model, optimizer, steps, backward=lambda model, step: loss(model, step=step).backward()):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()


def with_optimizer(model):
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def lose_second_host(model, optimizer, name):
    """Its ranks stand still for the test to strike, while the first host's go on and wait for them."""
    if dist.get_rank() >= 2:
        signal.pause()
    try:
        train(model, optimizer, [STEPS])
    except RankLostError as error:
        report(name, str(error))
        while not (folder / f"{name}.{1 - dist.get_rank()}").exists():
            time.sleep(0.05)  # torchrun ends the other rank as soon as this one fails
        raise


def first_life(model, optimizer):
    compare_strategies()
    train(model, optimizer, range(SAVED_STEPS))
    fsdp_flat.save_checkpoint(folder / "checkpoint", model, optimizer, {"steps": SAVED_STEPS})
    train(model, optimizer, [SAVED_STEPS])  # work that is lost
    report("saved", True)
    lose_second_host(model, optimizer, "bereft")


def second_life(model, optimizer):
    done = fsdp_flat.load_checkpoint(folder / "checkpoint", model, optimizer)["steps"]
    train(model, optimizer, range(done, STEPS))
    plain, plain_optimizer = with_optimizer(seeded())
    train(
        plain,
        plain_optimizer,
        range(STEPS),
        lambda plain, step: plain_backward(plain, lambda rank: loss(plain, rank, step).backward()),
    )
    assert_same_params(model, plain)
    report("resumed", done)
    signal.pause()  # the test ends the job


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    life = second_life if (folder / "checkpoint").exists() else first_life
    life(*with_optimizer(shard(seeded())))


if __name__ == "__main__":
    main()
