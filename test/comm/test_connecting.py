"""Ranks that are slow, die or run out of file descriptors while they connect, and unusual groups."""

import contextlib
import multiprocessing
import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from common import STRATEGIES, TRANSPORTS, assert_same_grads, backward_both, loss, pair, seeded, shard
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_flat import RankLostError, ShardingStrategy, load_checkpoint, save_checkpoint
from fsdp_flat._comm.control import links
from fsdp_flat._comm.control.addresses import selects
from fsdp_flat.testing import distributed, run

NAMES = st.text("abc01", min_size=1, max_size=3)


def before_first_call(action):
    """Have this rank do something after all have said where they listen."""
    call = links._call

    def first(*args):
        links._call = call
        action()
        return call(*args)

    links._call = first


@pytest.mark.parametrize("radix", [16, 2], ids=["all pairs", "in stages"])
@distributed(4, dies=[2], timeout=30)
def test_a_rank_that_dies_after_it_was_called_is_noticed(radix):
    links.RADIX, links._LATE_SECONDS = radix, 0.2
    if dist.get_rank() == 2:
        before_first_call(lambda: (time.sleep(0.5), os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(RankLostError, match=r"Lost rank|cannot reach rank"):
        shard(seeded())


@distributed(3)
def test_a_rank_that_is_slow_to_call_is_waited_for():
    links._LATE_SECONDS = 0.2
    if dist.get_rank() == 1:
        before_first_call(lambda: time.sleep(1))
    plain, model = pair()
    backward_both(plain, model)
    assert_same_grads(model, plain)


@pytest.mark.parametrize("spare", [0, 2, 4], ids=["to listen", "to call", "to accept"])
@distributed(3, timeout=30)
def test_a_rank_without_file_descriptors_says_so_and_holds_nobody_up(spare):
    links._LATE_SECONDS, module = 0.2, seeded()
    if dist.get_rank() != 1:
        with pytest.raises(RankLostError):
            shard(module)
    else:
        with pytest.raises(OSError, match=r"Rank 1 .*ulimit -n"), contextlib.ExitStack() as held:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            for number, descriptor in enumerate(taken):
                os.close(descriptor) if number < spare else held.callback(os.close, descriptor)
            shard(module)
    dist.barrier()  # so the others did not wait for its exit


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_group_that_was_made_by_hand_needs_no_default_group(transport, tmp_path):
    def train():
        rank, gloo = int(os.environ["RANK"]), dist.ProcessGroup.BackendType.GLOO
        store = dist.FileStore(str(tmp_path / "store"), 2)
        group = dist.ProcessGroup(store, rank, 2)
        group._set_default_backend(gloo)
        group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, 2))
        for strategy in STRATEGIES:
            plain, model = pair(process_group=group, transport=transport, sharding_strategy=strategy)
            loss(model, rank).backward()
            ((loss(plain, 0) + loss(plain, 1)) / 2).backward()
            assert_same_grads(model, plain)
            torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
            save_checkpoint(tmp_path / "run", model, extra=rank)
            assert load_checkpoint(tmp_path / "run", model) == rank
        with pytest.raises(ValueError, match="On rank 1: transport" if rank == 0 else "transport must be"):
            shard(seeded(), process_group=group, transport=["auto", "post"][rank])

    run(train, backend=None)


@distributed(1)
def test_a_process_that_has_trained_alone_can_fork_ranks():
    def train():
        plain, model = pair(sharding_strategy=ShardingStrategy.NO_SHARD)
        backward_both(plain, model)
        assert_same_grads(model, plain)

    train()
    dist.destroy_process_group()
    multiprocessing.current_process().daemon = False
    run(train, timeout=30)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(NAMES, min_size=1, max_size=3), NAMES)
def test_interfaces_are_selected_as_nccl_does(listed, name):
    pattern, begins = ",".join(listed), any(name[: len(each)] == each for each in listed)
    found = [selects(sign + pattern, name) for sign in ("", "^", "=", "^=")]
    assert found == [begins, not begins, name in listed, name not in listed]
