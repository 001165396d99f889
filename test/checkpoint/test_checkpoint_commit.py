"""The commit protocol: each rank is failed, delayed and killed at each step, and jobs race each other."""

import contextlib
import errno
import itertools
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from stamps import WRITES, Stamped, before_each_step, fails

from fsdp_flat import RankLostError
from fsdp_flat.checkpoint.folder.commit import Folder
from fsdp_flat.checkpoint.folder.index import Index
from fsdp_flat.checkpoint.folder.inspecting import inspect
from fsdp_flat.checkpoint.folder.reading import open_checkpoint
from fsdp_flat.checkpoint.folder.storage import storage_at
from fsdp_flat.checkpoint.folder.writing import Part
from fsdp_flat.testing import distributed, run

BOTH_FORMS = pytest.mark.parametrize("wait", [True, False])


def save_with(fault, victim, moment, model, folder, wait, **options):
    """Save the number 2, with a fault at one step of one rank. Returns whether the rank had such a step."""
    steps, reached = itertools.count(), []

    def hook(method, name):
        if dist.get_rank() == victim and next(steps) == moment:
            reached.append(name)
            fault()
        if dist.get_rank() == victim and not wait and name.endswith(".written") and method == "put":
            time.sleep(0.03)  # so that it is usually the last, and commits

    with before_each_step(hook, **options):
        if pending := model.save(folder, 2, wait=wait):
            pending.wait()
    return bool(reached)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def io_error():
    raise OSError(errno.EIO, "Input/output error")


@BOTH_FORMS
@pytest.mark.parametrize("fault", [io_error, lambda: time.sleep(0.03)], ids=["failed", "delayed"])
@distributed(timeout=180)
def test_a_rank_that_fails_or_is_slow_at_any_step(fault, wait, tmp_path):
    model, folder, refused = Stamped(), tmp_path / "run", 0
    for victim in 0, 1:
        for moment in itertools.count():
            model.save(folder, 1)
            assert len(list(folder.rglob("*"))) == 5  # whatever the last fault left is gone
            try:
                reached, error = save_with(fault, victim, moment, model, folder, wait), ""
            except (RuntimeError, OSError) as raised:
                reached, error = True, str(raised)
                assert fault is io_error and "Input/output error" in error
            outcomes = everyones((reached, bool(error)))
            assert outcomes[0][1] == outcomes[1][1]
            assert model.load(folder) == 2 or error
            refused += bool(error)
            if not outcomes[victim][0]:
                assert moment > 3
                break
    assert refused > 10 if fault is io_error else not refused


@BOTH_FORMS
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_at_any_step(victim, wait, tmp_path):
    def save(folder, moment):
        model = Stamped()
        model.save(folder, 1)
        with contextlib.suppress(RankLostError):
            die = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
            save_with(die, victim, moment, model, folder, wait, methods=WRITES)
            return "saved"

    def load_all(folders):
        model = Stamped()
        found = [model.load(folder) for folder in folders]
        for folder in folders:
            model.save(folder, 3)
            assert model.load(folder) == 3 and len(list(folder.rglob("*"))) == 5
        return found

    folders = []
    for moment in itertools.count():
        folders.append(tmp_path / str(moment))
        if run(save, args=[folders[-1], moment], dies=[victim])[victim] == "saved":
            break
    found = run(load_all, args=[folders])[0]
    assert found[:3] == [1, 1, 1] and found[-1] == 2
    assert found == sorted(found) or not wait  # in the background either rank may commit


def test_a_first_save_that_is_killed_leaves_a_folder_to_start_afresh_in(tmp_path):
    def save():
        def hook(method, name):
            if name.endswith("/index") and method == "put":
                os.kill(os.getpid(), signal.SIGKILL)

        with before_each_step(hook):
            Stamped().save(tmp_path, 1)

    def resume():
        model = Stamped()
        with pytest.raises(FileNotFoundError):
            model.load(tmp_path)
        model.save(tmp_path, 2)

    run(save, 1, dies=[0])
    assert list(tmp_path.glob("*/*.distcp"))
    run(resume)
    assert len(list(tmp_path.glob("shards-*"))) == 1


@distributed(world_size=1)
def test_an_old_copy_of_the_index_hides_no_later_save(tmp_path):
    model = Stamped()
    model.save(tmp_path, 1)
    old = (tmp_path / ".metadata").read_bytes()
    for number in 2, 3:
        model.save(tmp_path, number, keep=3)
    (tmp_path / ".metadata").write_bytes(old)  # as in a backup that `cp -r run/* backup` has refreshed
    assert [model.load(tmp_path, earlier=earlier) for earlier in range(3)] == [3, 2, 1]


@distributed
def test_a_load_beside_a_save_gets_one_save_or_an_error(tmp_path):
    """Before each of rank 1's reads in turn, another job replaces the checkpoint."""
    model = Stamped()
    outcomes = set()
    for moment in itertools.count():
        folder, steps, reached = tmp_path / str(moment), itertools.count(), []
        model.save(folder, 1)

        def hook(method, name, folder=folder, steps=steps, reached=reached, moment=moment):
            if dist.get_rank() == 1 and next(steps) == moment:
                reached.append(name)
                job(str(folder), 2, ranks=1)

        with before_each_step(hook):
            try:
                outcomes.add(model.load(folder))
            except RuntimeError as error:
                assert "another job" in str(error)
                outcomes.add("refused")
        if not everyones(reached)[1]:
            break
    assert outcomes == {1, "refused"}


@distributed
def test_a_job_that_is_overtaken_is_told_so(tmp_path):
    def hook(method, name):
        if name.endswith("/1.written") and not done:
            done.append(name)
            job(str(tmp_path), 2, ranks=1)

    model, done = Stamped(), []
    with before_each_step(hook, WRITES), fails("Another job has saved"):
        model.save(tmp_path, 1)
    assert number_in(str(tmp_path)) == 2 and len(list(tmp_path.glob("shards-*"))) == 1


def test_inspect_beside_a_job_finds_no_damage(tmp_path, capsys):
    def hook(method, name):
        if name.endswith(".distcp") and not done:
            done.append(name)
            with before_each_step(check, ["remove"]):
                job(str(tmp_path), 2, ranks=1)

    def check(method, name):
        assert (
            name.startswith(new()) or name.endswith("index") or Folder(storage_at(tmp_path)).is_replaced(old)
        )

    new, done = lambda: max(each.name for each in tmp_path.glob("shards-*")), []
    run(lambda: Stamped().save(tmp_path, 1), 1)
    old = Folder(storage_at(tmp_path)).choose(0)
    with before_each_step(hook, ["open"]):
        assert inspect(str(tmp_path))
    assert "by a later save" in capsys.readouterr().out


# Jobs as threads, of which a seeded choice decides who takes the next step.


def job(location, number, ranks, keep=1, spawn=lambda work: work()):
    folder = Folder(storage_at(location))
    save = folder.begin(0, whole_job=True)

    def rank_main(rank):
        folder.check_begun(save)
        part = Part({f"of_{rank}": torch.tensor(number)})
        folder.mark_written(save, rank, part.write(folder.storage, save.data_file(rank)))
        folder.commit(save, ranks, keep)

    for rank in range(ranks):
        spawn(lambda rank=rank: rank_main(rank))


def number_in(location):
    with open_checkpoint(location, 0) as reader:
        values = reader.read({key: torch.tensor(-1) for key in reader.metadata.state_dict_metadata})
    (number,) = {value.item() for value in values.values()}
    return number


class Killed(BaseException):
    pass


class Scheduler:
    def __init__(self, seed, deaths):
        self.chance, self.deaths = random.Random(seed), deaths
        self.turns, self.dead, self.back = {}, set(), threading.Semaphore(0)
        self.errors = []

    def spawn(self, work):
        def main():
            self.turns[thread].acquire()
            try:
                work()
            except BaseException as error:
                self.errors.append(error)
            del self.turns[thread]
            self.back.release()

        thread = threading.Thread(target=main, daemon=True)
        self.turns[thread] = threading.Semaphore(0)
        thread.start()

    def pause(self, method, name):
        if turn := self.turns.get(me := threading.current_thread()):
            self.back.release()
            turn.acquire()
            if me in self.dead or self.chance.random() < self.deaths:
                self.dead.add(me)
                raise Killed

    def run(self, check):
        while self.turns:
            # In bursts, so that one job is often held up for all of another's save.
            thread = self.chance.choice(list(self.turns))
            for _ in range(self.chance.choice([1, 1, 2, 5, 20])):
                if thread in self.turns:
                    self.turns[thread].release()
                    self.back.acquire()
            check()


@pytest.mark.parametrize(("scheme", "seeds"), [("memory", 60), ("file", 8)])
def test_jobs_that_race_and_die_always_leave_a_whole_checkpoint(scheme, seeds, tmp_path):
    def race(seed):
        location, scheduler = f"{scheme}://{tmp_path}/{seed}", Scheduler(seed, deaths=0.01 * (seed % 2))
        job(location, 0, ranks=1)
        with before_each_step(scheduler.pause):
            for number in 1, 2, 3:
                options = {"ranks": 1 + number % 2, "keep": 1 + seed % 3 // 2, "spawn": scheduler.spawn}
                scheduler.spawn(lambda number=number, options=options: job(location, number, **options))
            scheduler.run(lambda: number_in(location))
        assert all(isinstance(each, Killed | OSError | RuntimeError) for each in scheduler.errors), seed
        if not scheduler.dead:
            folder = Folder(storage_at(location))
            assert number_in(location) > 0, seed
            assert Index(folder.storage.get(".metadata"), "").save == folder.choose(0).name, seed

    run(lambda: [race(seed) for seed in range(seeds)], 1, backend=None, timeout=180)
