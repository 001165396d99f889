"""Saving in the background, and on a signal."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from checkpointing import adamw, assert_same_snapshot, fresh, snapshot, train, trained
from common import MixedNet, Net, loss
from stamps import Stamped, before_each_step, fails
from torch.utils.data import DataLoader

from fsdp_flat import ShardingStrategy, load_checkpoint, save_checkpoint, save_on_signal
from fsdp_flat.checkpoint.folder.commit import Folder
from fsdp_flat.checkpoint.folder.storage import storage_at
from fsdp_flat.testing import distributed, run


def in_background():
    return threading.current_thread().name == "fsdp_flat save"


@pytest.mark.parametrize(
    "options",
    [{"use_orig_params": False}, {"use_orig_params": True}, {"sharding_strategy": ShardingStrategy.NO_SHARD}],
    ids=["flat", "original", "replicated"],
)
@distributed
def test_a_save_in_the_background_has_the_state_of_its_call(options, tmp_path):
    pair, go = trained(MixedNet, **options), threading.Event()
    wanted, extra = [], {"steps": [], "tensor": torch.zeros(1)}
    with before_each_step(lambda *_: in_background() and go.wait()):
        for _ in range(2):  # the second reuses the first's memory
            go.clear()
            wanted.append(snapshot(*pair))
            pending = save_checkpoint(tmp_path, *pair, extra, keep=2, wait=False)
            train(*pair)
            extra["steps"].append(1)
            extra["tensor"] += 1
            go.set()
            pending.wait()
        pending.wait()  # again
    for earlier in 0, 1:
        loaded = fresh(MixedNet)
        extra = load_checkpoint(tmp_path, *loaded, earlier=earlier)
        assert len(extra["steps"]) == extra["tensor"].item() == 1 - earlier
        assert_same_snapshot(snapshot(*loaded), wanted[1 - earlier])


@distributed
def test_it_commits_with_no_further_call_and_a_load_waits_for_it(tmp_path):
    model = Stamped()
    model.save(tmp_path, 1, wait=False)
    while not (tmp_path / ".metadata").exists():
        time.sleep(0.01)
    with before_each_step(lambda *_: in_background() and time.sleep(0.01)):
        model.save(tmp_path, 2, wait=False)
        assert model.load(tmp_path) == 2


@distributed
def test_its_error_is_raised_on_all_ranks_by_the_next_save(tmp_path):
    def full(method, name):
        if in_background() and dist.get_rank() == 1 and method == "create":
            raise OSError("No space left on device")

    model = Stamped()
    model.save(tmp_path, 1)
    with before_each_step(full):
        pending = model.save(tmp_path, 2, wait=False)
        with fails(r"last save with wait=False has failed.*on rank 1.*No space left"):
            model.save(tmp_path / "elsewhere", 3)
    with fails("No space left"):
        pending.wait()
    assert model.load(tmp_path) == 1 and len(list(tmp_path.iterdir())) == 2
    with save_on_signal(tmp_path, model.model) as saved, before_each_step(full):
        model.save(tmp_path, 4, wait=False)
        signal.raise_signal(signal.SIGUSR1)
        assert saved(4)  # but it does not cost a preempted job its last chance
    assert model.load(tmp_path) == 4
    with pytest.raises(TypeError, match="extra holds something"):  # at once
        save_checkpoint(tmp_path, model.model, extra=object(), wait=False)


ENDS_AT_ONCE = """
import concurrent.futures, sys, threading, time
import torch.distributed as dist
from stamps import Stamped, before_each_step

def hook(method, name):
    if method == "create" and name.endswith(".distcp") and threading.current_thread().name == "fsdp_flat save":
        time.sleep(0.5)
        concurrent.futures.ThreadPoolExecutor().submit(int).result()  # as the clients of object stores do
        if sys.argv[1] == "bad":
            raise OSError("No space left on device")

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
hooked = before_each_step(hook)
hooked.__enter__()
Stamped().save(sys.argv[1], 1, wait=False)
dist.destroy_process_group()
"""


def test_the_process_outlasts_its_save_and_fails_with_it(tmp_path):
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    good, bad = (
        subprocess.Popen(
            [sys.executable, "-c", ENDS_AT_ONCE, name], cwd=tmp_path, env=env, stderr=subprocess.PIPE
        )
        for name in ("good", "bad")
    )
    errors = [each.communicate(timeout=120)[1].decode() for each in (good, bad)]
    assert (good.returncode, bad.returncode) == (0, 1), errors
    assert "The last checkpoint was not saved" in errors[1] and "No space left" in errors[1]
    assert run(lambda: Stamped().load(tmp_path / "good"), 1) == [1]


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGTERM), (1, signal.SIGUSR1)])
@distributed
def test_a_signal_to_one_rank_ends_in_a_save_by_all(victim, number, tmp_path):
    def steps(model, optimizer, schedule, first, saved=lambda _: False):
        for step in range(first, 5):
            train(model, optimizer, [step])
            schedule.step()
            if saved({"step": step + 1, "schedule": schedule.state_dict()}):
                return step

    def build():
        model, optimizer = fresh(Net)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def in_the_third_forward(*_, forwards=iter(range(9))):  # noqa: B008
        if next(forwards) == 2 and dist.get_rank() == victim:
            os.kill(os.getpid(), number)

    straight, stopped, resumed, handler = build(), build(), build(), signal.getsignal(number)
    steps(*straight, 0)
    stopped[0].register_forward_hook(in_the_third_forward)
    with save_on_signal(tmp_path, *stopped[:2]) as saved:
        assert steps(*stopped, 0, saved) == 2
        assert not saved()
    assert signal.getsignal(number) == handler
    extra = load_checkpoint(tmp_path, *resumed[:2])
    resumed[2].load_state_dict(extra["schedule"])
    steps(*resumed, extra["step"])
    assert_same_snapshot(snapshot(*resumed[:2]), snapshot(*straight[:2]))


@distributed(world_size=1)
def test_a_signal_that_no_save_answers_is_not_swallowed(tmp_path):
    model, heard = Stamped().model, []
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with save_on_signal(tmp_path, model):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        signal.raise_signal(signal.SIGUSR1)
        assert not heard
    assert heard == [signal.SIGUSR1]
    with pytest.raises(ValueError, match="keep"), save_on_signal(tmp_path, model, keep=0):
        pass


@pytest.mark.parametrize("how", ["group", "group, workers made earlier", "every process"])
@distributed
def test_a_signal_that_is_also_sent_to_a_loaders_workers(how, tmp_path):
    def send():
        """From another process, as a worker ends quietly if its parent is the sender."""
        workers = multiprocessing.active_children()
        pids = [os.getpid(), *(each.pid for each in workers)] if how == "every process" else [-os.getpid()]
        subprocess.run(
            ["sh", "-c", f"kill -15 {' '.join(map(str, pids))}"], start_new_session=True, check=True
        )
        time.sleep(0.3)

    if os.getpgrp() != os.getpid():
        os.setpgrp()  # as under torchrun
    multiprocessing.current_process().daemon = False
    model, loader = Stamped().model, DataLoader(range(99), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader) if "earlier" in how else None
    with save_on_signal(tmp_path, model) as saved:
        batches = batches or iter(loader)
        next(batches)
        handler = signal.getsignal(signal.SIGCHLD)
        send()
        if how != "every process":
            assert len(list(batches)) == 98
        assert saved(1) and signal.getsignal(signal.SIGCHLD) is handler
    assert load_checkpoint(tmp_path, model) == 1


@distributed(world_size=1)
def test_nested_blocks_all_save_and_lose_no_other_save(tmp_path):
    model, heard = Stamped(), []
    signal.signal(
        signal.SIGUSR1, lambda *_: heard.append(Folder(storage_at(tmp_path / "b")).choose(0).number)
    )
    signal.signal(signal.SIGCHLD, print)
    for number in 1, 2:
        model.save(tmp_path / "a", number, keep=5)
    with (
        before_each_step(lambda *_: in_background() and time.sleep(0.01)),
        save_on_signal(tmp_path / "a", model.model) as outer,
        save_on_signal(tmp_path / "b", model.model) as inner,
    ):
        signal.raise_signal(signal.SIGUSR1)
        assert outer(2) and inner(2) and not outer() and not inner()
        model.save(tmp_path / "b", 3, wait=False)
        signal.raise_signal(signal.SIGUSR1)
    assert heard == [2]  # the save in the background was whole by then
    assert model.load(tmp_path / "a", earlier=2) == 1 and signal.getsignal(signal.SIGCHLD) is print


@pytest.mark.parametrize("during", ["forward", "backward", "step", "save"])
@distributed
def test_a_save_from_a_signal_handler_is_refused(during, tmp_path):
    def handler(*_):
        try:
            save_checkpoint(tmp_path / "handler", model, optimizer)
        except RuntimeError as error:
            refusals.append(str(error))

    def send(*_):
        if not refusals:
            signal.raise_signal(signal.SIGUSR1)

    (model, _), refusals = trained(Net), []
    optimizer = adamw(model)
    signal.signal(signal.SIGUSR1, handler)
    if during == "forward":
        model.blocks[1].register_forward_hook(send)
    if during == "backward":
        model.blocks[1].register_full_backward_hook(send)
    loss(model).backward()
    if during == "step":
        optimizer.register_step_post_hook(send)
    optimizer.step()
    with before_each_step(send) if during == "save" else contextlib.nullcontext():
        save_checkpoint(tmp_path / "loop", model, optimizer)
    assert len(refusals) == 1 and "save_checkpoint() cannot run during" in refusals[0]
    assert not (tmp_path / "handler").exists()
    train(model, optimizer)
