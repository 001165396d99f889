"""Exceptions, interrupts, and ranks that die or are late."""

import contextlib
import datetime
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, Net, batch, loss, pair, shard
from replica import ORIG, backward, for_each_setting, no_sync, refused, same_script, sgd, train, trains_on
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import RankLostError, ShardingStrategy
from fsdp_flat._comm.control import links
from fsdp_flat.testing import distributed, run

#: A survivor that has not named the dead rank by then counts as hung.
NOTICE_SECONDS = 10

# Places at which something can happen


def in_forward(name):
    @contextlib.contextmanager
    def place(model, event):
        with model.get_submodule(name).register_forward_hook(lambda *_: event()):
            yield

    return place


def in_backward(name):
    @contextlib.contextmanager
    def place(model, event):
        def hook(_, __, out):
            if out.requires_grad:
                out.register_hook(lambda _: event())

        with model.get_submodule(name).register_forward_hook(hook):
            yield

    return place


PLACES = {
    f"{place.__name__}_{name}": place(name)
    for place in (in_forward, in_backward)
    for name in ("stem", "blocks.1.up", "blocks.1", "head")
}

# Exceptions on all ranks


def interrupt():
    raise KeyboardInterrupt


def _summon(model):
    with FSDP.summon_full_params(model):
        return model.head.bias.detach().clone()


@pytest.mark.parametrize("place", PLACES)
@distributed
def test_model_is_at_rest_after_an_exception(place):
    def fail(model, work=backward):
        with pytest.raises(KeyboardInterrupt), PLACES[place](model, interrupt):
            work(model, 9)
        model.zero_grad()

    def checkpointed(model, step):
        checkpoint(model, batch().requires_grad_(), use_reentrant=True).sum().backward()

    def accumulating(model, step):
        with no_sync(model):
            backward(model, step)

    def script(model):
        shapes, seen = [param.shape for param in model.parameters()], []
        for work, then in (
            (backward, lambda m: dict(m.state_dict())),
            (checkpointed, _summon),
            (accumulating, lambda m: sgd(m).step()),
            (backward, lambda m: None),
        ):
            fail(model, work)
            assert [param.shape for param in model.parameters()] == shapes
            seen.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, then(model)))
            train(model, steps=1)
        return seen

    same_script(script)


@distributed
def test_failed_forward_keeps_earlier_gradients_and_graphs():
    def work(model, step):
        backward(model, step)
        pending = loss(model, step=8)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(2, 2))
        pending.backward()

    same_script(lambda model: train(model, work))


@distributed
def test_exception_caught_inside_forward():
    class Retrying(Net):
        def forward(self, x):
            with contextlib.suppress(RuntimeError):
                self.blocks[1](torch.ones(2))
            return super().forward(x)

    same_script(train, Retrying)


@distributed
def test_exception_in_recomputation():
    class Recomputed(Net):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def script(model):
        value = loss(model)
        with pytest.raises(KeyboardInterrupt), in_forward("blocks.1.up")(model, interrupt):
            value.backward()
        train(model)

    same_script(script, Recomputed)


@distributed
def test_exception_in_summon():
    def script(model):
        with pytest.raises(KeyboardInterrupt), FSDP.summon_full_params(model), torch.no_grad():
            model.head.weight.zero_()
            with in_forward("blocks.1.up")(model, interrupt):
                model(batch())
        train(model)

    same_script(script)


@distributed
def test_ranks_that_fail_at_different_places_train_on():
    """As when all run out of memory. Under `shm` no rank waits for another in the middle of a forward."""
    plain, model = pair(transport="shm")
    with pytest.raises(KeyboardInterrupt), in_forward(["stem", "head"][dist.get_rank()])(model, interrupt):
        backward(model, 0)
    trains_on(plain, model)


@distributed
def test_interrupt_while_waiting_for_another_rank():
    """Ctrl-C reaches all ranks, wherever each is. A handler then saves."""

    def check(plain, model):
        trains_on(plain, model)
        dist.barrier()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            if dist.get_rank() == 0:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                backward(model, 0)
            else:
                with in_backward("blocks.1")(model, lambda: (dist.barrier(), interrupt())):
                    backward(model, 0)
        if dist.get_rank() == 0:
            dist.barrier()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        trains_on(plain, model)

    for_each_setting(check, modes=ORIG)


# Deaths


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_death_named(model, victim, place=PLACES["in_backward_blocks.1"], work=train):
    """The other ranks stay alive, so nothing but the package can tell them."""
    train(model, steps=1)
    signal.alarm(NOTICE_SECONDS)
    event = die if dist.get_rank() == victim else lambda: None
    with refused(model, RankLostError, f"Lost rank {victim}: it died"), place(model, event):
        work(model)
    with pytest.raises(RankLostError, match=f"rank {victim}"):
        train(model)
    signal.alarm(0)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("place", ["in_forward_blocks.1", "in_backward_blocks.1.up", "in_backward_stem"])
@distributed(world_size=3, dies=[0])
def test_survivors_name_a_dead_rank(place, transport):
    assert_death_named(shard(Net(), transport=transport), 0, PLACES[place])


@pytest.mark.parametrize(
    "call",
    [lambda m: m.state_dict(), _summon, lambda m: m.clip_grad_norm_(1), lambda m: shard(Net())],
    ids=["save", "summon", "clip", "wrap"],
)
@distributed(dies=[1])
def test_death_between_steps(call):
    @contextlib.contextmanager
    def at_once(_, event):
        event()
        yield

    assert_death_named(shard(Net()), 1, at_once, call)


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=4, dies=[3], env={"LOCAL_WORLD_SIZE": "2"})
def test_death_in_a_hybrid_mesh_reaches_a_rank_that_shares_no_group(transport):
    assert_death_named(shard(Net(), sharding_strategy=ShardingStrategy.HYBRID_SHARD, transport=transport), 3)


@distributed(world_size=6, dies=[2])
def test_death_is_passed_on_in_a_large_group():
    links.RADIX = 2
    assert_death_named(shard(Net()), 2)


@distributed(dies=[1])
def test_forked_worker_does_not_hide_its_parents_death():
    model = shard(Net(), transport="p2p")
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[3 * NOTICE_SECONDS]).start()
    assert_death_named(model, 1)


@distributed
def test_forked_worker_cannot_use_the_model():
    plain, model = pair()

    def worker():
        with pytest.raises(RankLostError, match="forked process"):
            model(batch())

    process = multiprocessing.get_context("fork").Process(target=worker)
    process.start()
    process.join()
    assert process.exitcode == 0
    trains_on(plain, model)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_nothing_is_left_behind(sent, tmp_path):
    def job():
        os.chdir(tmp_path)
        model = shard(Net(), transport="shm")
        train(model)
        mapped = [
            line.split(maxsplit=5)[-1]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if " rw-s " in line
        ]
        # Shared memory has no name in any file system, so there is nothing that could stay.
        assert mapped and all(path.startswith("/memfd:fsdp_flat") for path in mapped)
        assert not multiprocessing.active_children()
        dist.barrier()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signalled = in_backward("blocks.1")(model, lambda: os.kill(os.getpid(), sent))
        with pytest.raises((KeyboardInterrupt, RankLostError)), signalled:
            train(model)

    run(job, dies=[0, 1], env={"TMPDIR": str(tmp_path)})
    assert not list(tmp_path.iterdir())


# Late ranks


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_timeout_says_who_is_missing(transport):
    group = dist.new_group(timeout=datetime.timedelta(seconds=1.5))
    model = shard(Net(), process_group=group, transport=transport)
    if dist.get_rank() != 1:
        with refused(model, RankLostError, "the process group's timeout, for rank 1 after"):
            train(model)
    dist.barrier()
    with pytest.raises(RankLostError, match="for rank 1"):
        train(model)


@distributed(world_size=5)
def test_timeout_in_a_large_group_blames_the_rank_that_is_missing():
    links.RADIX = 2
    model = shard(Net(), process_group=dist.new_group(timeout=datetime.timedelta(seconds=1.5)))
    if dist.get_rank() != 1:
        time.sleep(0.3 * (dist.get_rank() == 2))  # those that wait for its neighbour run out of time first
        with pytest.raises(RankLostError, match="for rank 1 after"):
            train(model)
    dist.barrier()


@distributed
def test_slow_rank_is_waited_for():
    def check(plain, model):
        with in_backward("blocks.1")(model, lambda: time.sleep(0.3 * dist.get_rank())):
            trains_on(plain, model)

    for_each_setting(check, modes=ORIG)
