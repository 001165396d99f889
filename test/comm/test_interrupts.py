"""Ctrl-C at any moment, calls from other threads and from signal handlers, and long waits."""

import contextlib
import functools
import itertools
import logging
import logging.handlers
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, Net, assert_same_params, batch, loss, pair, predict, seeded, shard, whole_grads
from replica import ORIG, average, backward, for_each_setting, named, no_sync, sgd, train, trains_on
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision, OutOfStepError, ShardingStrategy
from fsdp_flat._comm.control import links, peers
from fsdp_flat.checkpoint import save_checkpoint, set_state_dict
from fsdp_flat.testing import distributed

#: How many moments each test tries. A few thousand reach nearly all that there are.
MOMENTS = int(os.environ.get("MOMENTS", 15))

# Ctrl-C


def interrupted(work, at):
    """Run `work`, and raise at the `at`th place where Python could run a signal handler.

    Returns how many it passed, and the exception, which a notebook keeps too.
    """
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return"):
            passed += 1
            if passed == at:
                raise KeyboardInterrupt

    try:
        try:
            sys.setprofile(count)
            work()
        finally:
            sys.setprofile(None)
            torch.set_grad_enabled(True)  # as with a plain model, `torch.no_grad` may be left open
    except (KeyboardInterrupt, OutOfStepError) as error:
        return passed, error
    return passed, None


def again(call):
    """The ranks' next call raises at most once, on all of them. In a mesh, each group may do so."""
    for _ in range(4 if dist.get_world_size() == 4 else 1):
        with contextlib.suppress(OutOfStepError):
            return call()
    return call()


def start_afresh(model):
    model.zero_grad()
    model.clip_grad_norm_(1)  # so that no rank takes this step for the one that was interrupted
    backward(model, 0)


def summon(model):
    with FSDP.summon_full_params(model):
        pass


def recomputed(model):
    checkpoint(model, batch().requires_grad_(), use_reentrant=True).sum().backward()


def accumulated(model):
    with no_sync(model):
        backward(model, 1)
    backward(model, 2)


WORK = {
    "step": lambda model: backward(model, 1),
    "recomputed": recomputed,
    "accumulated": accumulated,
    "state_dict": lambda model: model.state_dict(),
    "summon": summon,
}


def assert_survives(plain, model, work, moments=MOMENTS, **tolerances):
    """Each rank is interrupted somewhere else, or not at all. Then the gradients are the plain model's."""
    backward(plain, 0)
    average(plain)
    want, draw = whole_grads(plain), random.Random(dist.get_rank())
    for _ in range(3):
        length, _ = interrupted(functools.partial(work, model), at=0)
    for _ in range(moments):
        at = draw.randrange(1, length + length // 4)
        with named(moment=at):
            _, kept = interrupted(functools.partial(work, model), at)
            if work in (summon, accumulated):  # a `with` block that is left open ends with its traceback
                kept = None
            again(lambda: start_afresh(model))
            torch.testing.assert_close(whole_grads(model), want, **tolerances)
            del kept
    assert_same_params(model, plain)


@pytest.mark.parametrize("name", WORK)
@distributed
def test_ctrl_c_at_any_moment(name):
    for_each_setting(lambda plain, model: assert_survives(plain, model, WORK[name]), lambda: Net(2))


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_ctrl_c_where_ranks_pass_messages_on(transport):
    links.RADIX = 2
    plain, model = pair(lambda: Net(2), transport=transport, mixed_precision=MixedPrecision(torch.float64))
    assert_survives(plain, model, WORK["step"])


@distributed(world_size=4, env={"LOCAL_WORLD_SIZE": "2"})
def test_ctrl_c_in_a_hybrid_mesh():
    assert_survives(*pair(lambda: Net(2), sharding_strategy=ShardingStrategy.HYBRID_SHARD), WORK["step"])


@distributed
def test_ctrl_c_at_each_collective_of_a_save(tmp_path):
    def once(real):
        def call(*args, **kwargs):
            if stops:
                raise stops.pop()
            return real(*args, **kwargs)

        return call

    model = shard(seeded())
    for victim, name in itertools.product([0, 1], ["gather", "scatter"]):
        stops = [KeyboardInterrupt] * (dist.get_rank() == victim)
        stop = once(getattr(dist, name))
        with (
            mock.patch.object(dist, name, stop),
            mock.patch.object(dist.distributed_c10d, name, stop),  # which the collectives of objects call
            pytest.raises((KeyboardInterrupt, OutOfStepError)),
        ):
            save_checkpoint(tmp_path, model)
        again(lambda: save_checkpoint(tmp_path, model))


@distributed
def test_ctrl_c_while_recovering_from_an_exception():
    def fail_and_go_on(model):
        with contextlib.suppress(ZeroDivisionError), mock.patch("torch.tanh", lambda _: 1 / 0):
            backward(model, 1)
        predict(model)

    def work(model):
        tanh = torch.tanh
        try:
            fail_and_go_on(model)
        finally:
            torch.tanh = tanh

    for_each_setting(lambda plain, model: assert_survives(plain, model, work), lambda: Net(2), ORIG)


# Updates that are cut short


@contextlib.contextmanager
def logged():
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("fsdp_flat").addHandler(handler)
    lines = []
    yield lines
    logging.getLogger("fsdp_flat").removeHandler(handler)
    lines += [record.getMessage() for record in handler.buffer]


class Halting(torch.optim.SGD):
    """Calls `halfway` when it has updated its first parameter."""

    accepts_shards = True
    halfway = staticmethod(lambda: None)

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad, alpha=0.1)
            self.halfway()


def interrupt(*_):
    raise KeyboardInterrupt


@distributed(world_size=1)
def test_a_step_that_runs_its_closure_again_gets_no_warning():
    model = shard(seeded(), use_orig_params=True)
    with logged() as lines:
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        optimizer.step(lambda: (optimizer.zero_grad(), (value := loss(model)).backward(), value)[-1])
    assert not lines


@pytest.mark.parametrize("where", ["weights", "optimizer"])
@distributed
def test_half_a_load_is_refused_until_a_whole_one(where, tmp_path):
    plain, model = pair()
    optimizer, state = sgd(model), plain.state_dict()
    both = {"model_state_dict": state, "optim_state_dict": FSDP.optim_state_dict(model, optimizer)}
    cut = {
        "weights": mock.patch("fsdp_flat.checkpoint.loading._write", interrupt),
        "optimizer": mock.patch.object(optimizer, "load_state_dict", interrupt),
    }[where]
    with contextlib.suppress(KeyboardInterrupt), cut if dist.get_rank() else contextlib.nullcontext():
        set_state_dict(model, optimizer, **both)
    again(lambda: model.clip_grad_norm_(1))
    for call in train, lambda each: each.state_dict(), functools.partial(save_checkpoint, tmp_path / "run"):
        with pytest.raises(RuntimeError, match=r"loaded only in part: .*rank 1"):
            call(model)
    model.load_state_dict(state)
    trains_on(plain, model)


@pytest.mark.parametrize("how", ["cut", "missed"])
@distributed
def test_half_a_step_is_not_saved_and_gets_a_warning(how, tmp_path):
    model = shard(seeded())
    optimizer = Halting(model.parameters()) if how == "cut" else sgd(model)
    backward(model, 0)
    if dist.get_rank() == 0:
        optimizer.step()
    elif how == "cut":
        with pytest.raises(KeyboardInterrupt), mock.patch.object(optimizer, "halfway", interrupt):
            optimizer.step()
    with pytest.raises(RuntimeError, match=r"cut short: .*rank 1.* `step` for"):
        again(lambda: save_checkpoint(tmp_path / "run", model))
    with logged() as lines:
        train(model, optimizer=optimizer)
    if dist.get_rank() == 1:
        assert len(lines) == 1 and "half an optimizer's step" in lines[0]
    save_checkpoint(tmp_path / "run", model)


@distributed
def test_a_save_from_inside_another_call_is_refused(tmp_path):
    """As a signal handler would make it."""
    model, refusals = shard(seeded()), []
    optimizer = Halting(model.parameters())

    def handler(*_):
        with pytest.raises(RuntimeError, match="cannot run during") as caught:
            save_checkpoint(tmp_path / "run", model)
        refusals.append(str(caught.value))

    with model.blocks[0].up.register_forward_hook(
        lambda _, __, out: (handler(), out.register_hook(handler), out)[-1]
    ):
        backward(model, 0)
    with model.head.register_state_dict_pre_hook(handler):
        model.state_dict()
    optimizer.halfway = handler
    optimizer.step()
    for refusal, call in zip(refusals, ["forward", "backward", "state_dict()", "step"], strict=False):
        assert call in refusal
    save_checkpoint(tmp_path / "run", model)


# Threads


def on_thread(call):
    with ThreadPoolExecutor(thread_name_prefix="helper") as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize("during", ["forward", "backward", "state_dict"])
@distributed
def test_a_call_from_another_thread_is_refused_and_harms_nothing(during):
    def check(plain, model):
        other, refused = shard(seeded(), transport=model.transport), []
        others_loss = loss(other)
        calls = [
            model.state_dict,
            sgd(model).step,
            lambda: summon(model),
            lambda: predict(model),
            lambda: model.clip_grad_norm_(1),
            lambda: shard(Net()),
            lambda: others_loss.backward(retain_graph=True),
        ]

        def intrude(*_):
            for call in calls:
                with pytest.raises(RuntimeError, match=f"thread 'helper_0' cannot run during .*{during}"):
                    on_thread(call)
            refused.append(True)

        def in_backward(_, __, out):
            out.register_hook(intrude)

        up = model.blocks[0].up
        with {
            "forward": lambda: up.register_forward_hook(intrude),
            "backward": lambda: up.register_forward_hook(in_backward),
            "state_dict": lambda: up.register_state_dict_pre_hook(intrude),
        }[during]():
            trains_on(plain, model)
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert refused

    for_each_setting(check, modes=ORIG)


@distributed
def test_threads_may_take_turns():
    """Rank 0 stays on its main thread."""

    def check(plain, model):
        run = on_thread if dist.get_rank() else lambda call: call()
        train(plain, lambda each, step: run(loss(each, step=step).backward))
        train(model, lambda each, step: run(loss(each, step=step).backward))
        run(lambda: trains_on(plain, model))
        with FSDP.summon_full_params(model):
            torch.testing.assert_close(run(lambda: predict(model)), predict(plain))

    for_each_setting(check, modes=ORIG)


@distributed
def test_ranks_that_a_thread_has_put_out_of_step_say_so():
    _, model = pair()
    with pytest.raises(OutOfStepError, match="On rank 1 the call came from a thread"):
        on_thread(model.state_dict) if dist.get_rank() else train(model)


# Long waits


@distributed(world_size=3)
def test_a_long_wait_is_logged_once():
    peers.PATIENCE_SECONDS = 0.2
    _, model = pair()
    with logged() as lines:
        time.sleep(1.2 * (dist.get_rank() == 2))
        model.state_dict()
    if dist.get_rank() == 0:
        (line,) = [each for each in lines if " for rank 2 after" in each][:2]
        assert "rank 0 has waited" in line and "state_dict()" in line.partition("usual cause")[0]
        assert "`if rank == 0:`" in line


@distributed
def test_a_long_wait_in_a_collective_is_logged_once():
    peers.PATIENCE_SECONDS = 0.2
    model = FSDP(seeded(), transport="collective")
    late = threading.Event()

    def slowly(*args, all_to_all=dist.all_to_all_single, **kwargs):
        if dist.get_rank() and not late.is_set():
            late.set()
            time.sleep(1.2)
        return all_to_all(*args, **kwargs)

    with logged() as lines, mock.patch.object(dist, "all_to_all_single", slowly):
        backward(model, 0)
    found = [
        each for each in lines if "rank 1 in a collective of gloo after it reduced the gradients" in each
    ]
    assert len(found) == (dist.get_rank() == 0)
