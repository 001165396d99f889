import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn

import fsdp_flat
from fsdp_flat.testing import RankFailure, assert_matches_plain, distributed, plain_backward, run

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def failure_of(fn, *args, **options):
    with pytest.raises(RankFailure) as caught:
        run(fn, *args, **options)
    return caught.value


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def exists(pid):
    return Path("/proc", str(pid)).exists()


def start_sleeper():
    return subprocess.Popen(["sleep", "120"], start_new_session=True).pid


class TestRun:
    @pytest.mark.parametrize("size", [1, 3])
    def test_returns_each_ranks_value(self, size):
        offset = 10

        def total(scale):
            value = torch.full((100_000,), float(dist.get_rank() + 1))
            dist.all_reduce(value)
            return value * scale + offset + dist.get_rank()

        want = [torch.full((100_000,), float(size * (size + 1) + 10 + rank)) for rank in range(size)]
        torch.testing.assert_close(run(total, size, args=(2,)), want)

    def test_environment_threads_and_seed(self):
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "FLAVOUR"]
        seen = run(
            lambda: ([os.environ[name] for name in names], torch.get_num_threads(), torch.initial_seed()),
            env={"FLAVOUR": "mint"},
        )
        assert seen == [([rank, rank, "2", "2", "mint"], 1, 0) for rank in "01"]
        assert "FLAVOUR" not in os.environ

    def test_no_backend_means_no_group(self):
        assert run(dist.is_initialized, backend=None) == [False, False]

    def test_works_after_the_caller_used_its_thread_pool(self):
        big = torch.ones(1000, 1000)
        want = (big @ big + 1).mean().item()
        assert run(lambda: (big @ big + 1).mean().item(), timeout=20) == pytest.approx([want, want])

    def test_takes_under_a_second(self):
        def seconds():
            start = time.monotonic()
            run(lambda: torch.optim.SGD([nn.Parameter(torch.ones(1))]).step())
            return time.monotonic() - start

        assert min(seconds() for _ in range(5)) < 1

    def test_rank_that_returns_early_stays_alive(self):
        def body():
            pids = [None, None]
            dist.all_gather_object(pids, os.getpid())
            if dist.get_rank() == 1:
                time.sleep(0.3)
                os.kill(pids[0], 0)
            return "done"

        assert run(body) == ["done", "done"]

    def test_output_appears_once(self, capfd):
        print("before", end=" ")
        run(lambda: print("inside ", end=""))  # one write, which the other rank's cannot split
        assert capfd.readouterr().out == "before inside inside "

    @pytest.mark.parametrize("bad", [{"world_size": 0}, {"timeout": 0}, {"dies": [2]}])
    def test_bad_argument_is_named(self, bad):
        with pytest.raises(ValueError, match=next(iter(bad))):
            run(print, **bad)

    def test_refuses_to_run_inside_a_rank(self):
        assert "that has a process group" in str(failure_of(lambda: run(print), 1))


class TestFailures:
    def test_exception_shows_its_traceback(self):
        def faulty():
            if dist.get_rank() == 1:
                raise KeyError("the cause")
            dist.barrier()

        failure = failure_of(faulty, 3)
        assert failure.rank == 1
        assert str(failure).startswith("rank 1 of 3 raised")
        assert "in faulty" in str(failure)
        assert str(failure).endswith("KeyError: 'the cause'")

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
    def test_crash_comes_before_the_errors_it_causes(self, number):
        def crashing():
            dist.barrier()
            if dist.get_rank() == 1:
                signal.raise_signal(number)
            dist.barrier()

        failure = failure_of(crashing)
        assert str(failure).startswith(f"rank 1 of 2 was killed by {number.name}")
        assert ("in crashing" in str(failure)) == (number == signal.SIGSEGV)

    def test_silent_exit_is_a_failure(self):
        assert "exited with status 0" in str(failure_of(lambda: os._exit(0), 1))

    def test_hang_shows_every_stack(self):
        def waits():
            dist.barrier()

        def sleeps():
            time.sleep(120)

        failure = failure_of(lambda: [waits, sleeps, dict][dist.get_rank()](), 3, timeout=3)
        _, first, second = str(failure).split("is still running")
        assert failure.rank is None
        assert "in waits" in first
        assert "in sleeps" in second
        assert second.endswith("rank 2 has returned")
        assert "_pytest" not in str(failure)

    def test_planned_death(self):
        def body():
            if dist.get_rank() == 0:
                signal.raise_signal(signal.SIGKILL)
            with pytest.raises(RuntimeError):
                dist.barrier()
            return "survived"

        assert run(body, dies=[0]) == [None, "survived"]

    def test_group_timeout(self):
        failure = failure_of(lambda: dist.get_rank() or dist.barrier(), group_timeout=2)
        assert failure.rank == 0
        assert "timed out" in str(failure).lower()

    def test_unpicklable_result(self):
        assert "return value cannot be pickled" in str(failure_of(lambda: lambda: None))

    @pytest.mark.parametrize("verdict", [pytest.skip, pytest.xfail])
    def test_pytest_verdict_on_one_rank_holds_for_the_test(self, verdict):
        with pytest.raises(verdict.Exception, match="no card"):
            run(lambda: verdict("no card") if dist.get_rank() else dist.barrier())

    def test_skip_hides_no_failure(self):
        def body():
            dist.barrier()
            (pytest.fail if dist.get_rank() else pytest.skip)("why")

        assert failure_of(body).rank == 1


@needs_proc
class TestNothingIsLeft:
    def test_after_a_run(self):
        run(int)
        descriptors = os.listdir("/proc/self/fd")
        pids = run(lambda: [os.getpid(), os.getppid(), start_sleeper()])
        assert not any(exists(pid) for group in pids for pid in group)
        assert len(os.listdir("/proc/self/fd")) <= len(descriptors)

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
    def test_after_the_caller_is_ended(self, number, tmp_path):
        script = """
            import os, pathlib, signal, subprocess, time
            from fsdp_flat.testing import run

            def body():
                child = subprocess.Popen(["sleep", "120"], start_new_session=True)
                for pid in (os.getpid(), child.pid):
                    pathlib.Path(f"{pid}.pid").touch()
                time.sleep(120)

            signal.signal(signal.SIGINT, signal.default_int_handler)
            run(body)
        """
        caller = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(script)],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path)},
            start_new_session=True,
        )
        try:
            assert eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 4)
            assert list(tmp_path.glob("fsdp_flat_*"))
        finally:
            os.killpg(caller.pid, number)
            caller.wait()
        assert eventually(lambda: not any(exists(path.stem) for path in tmp_path.glob("*.pid")), 10)
        assert eventually(lambda: not list(tmp_path.glob("fsdp_flat_*")), 10)


class TestDecorator:
    @pytest.mark.parametrize("word", ["a", "b"])
    @distributed(world_size=[1, 3], timeout=30)
    def test_fixtures_and_parameters(self, tmp_path, word, world_size):
        (tmp_path / f"{word}{dist.get_rank()}").touch()
        dist.barrier()
        assert {path.name for path in tmp_path.iterdir()} == {f"{word}{r}" for r in range(world_size)}

    @distributed([3])
    @pytest.mark.parametrize("size", [3])
    def test_size_need_not_be_an_argument(self, size):
        assert dist.get_world_size() == size

    @distributed
    def test_bare(self, world_size):
        assert_expected_inline(f"{world_size} of {dist.get_world_size()}", """2 of 2""")

    def test_failing_body_fails(self):
        @distributed()
        def body():
            assert_expected_inline("new", """old""")

        with pytest.MonkeyPatch.context() as patch, pytest.raises(RankFailure, match="Mismatch"):
            patch.delenv("EXPECTTEST_ACCEPT", raising=False)
            body()

    def test_misspelt_option(self):
        with pytest.raises(TypeError, match="timout"):
            distributed(timout=1)

    def test_expecttest_accepts_each_text_once(self, tmp_path):
        source = textwrap.dedent(
            '''
            from expecttest import assert_expected_inline
            from fsdp_flat.testing import distributed

            @distributed([2, 3])
            def test_first():
                assert_expected_inline("a\\nb", """{}""")

            @distributed(2)
            def test_second():
                assert_expected_inline("c", """{}""")
            '''
        )
        path = tmp_path / "test_accept.py"
        path.write_text(source.format("", ""))
        env = {**os.environ, "EXPECTTEST_ACCEPT": "1"}
        subprocess.run([sys.executable, "-m", "pytest", "-q", path], cwd=tmp_path, env=env, check=True)
        assert path.read_text() == source.format("\\\na\nb", "c")


class Net(nn.Module):
    """Has dropout, buffers that depend on the data and feed the output, and layers that ranks skip."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 4))
        self.odd_ranks_only = nn.Linear(4, 4)
        self.unused = nn.Linear(4, 4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x, rank):
        self.centre = self.centre + x.mean(0)
        y = self.body(x) - self.centre
        return self.odd_ranks_only(y) if rank % 2 else y


def net_loss(model, rank, step):
    return model(torch.randn(6, 4), rank).square().mean()


def replicated_sgd(params, scale=1.0):
    """Data parallelism by hand, to test the oracle against something other than the wrapper."""
    params = list(params)

    def average(*_):
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            dist.all_reduce(param.grad)
            param.grad *= scale / dist.get_world_size()

    optimizer = torch.optim.SGD(params, lr=0.1)
    if getattr(params[0], "replicated", False):
        optimizer.register_step_pre_hook(average)
    return optimizer


def replicate(module):
    next(module.parameters()).replicated = True
    return module


class TestPlainBackward:
    @distributed(2)
    def test_adds_the_average_and_keeps_none(self):
        model = nn.ParameterDict({name: torch.ones(()) for name in ["all", "one", "none", "earlier"]})
        model["all"].grad = torch.tensor(100.0)
        model["earlier"].grad = torch.tensor(7.0)

        def work(rank):
            (model["all"] * (rank + 1) + (model["one"] * 8 if rank else 0)).backward()
            return rank

        assert plain_backward(model, work) == [0, 1]
        grads = {name: None if p.grad is None else p.grad.item() for name, p in model.items()}
        assert grads == {"all": 101.5, "one": 4.0, "none": None, "earlier": 7.0}

    @distributed(3)
    def test_leaves_this_ranks_buffers(self):
        model = nn.BatchNorm1d(1, momentum=0.5)
        plain_backward(model, lambda rank: model(torch.full((2, 1), 2.0 * rank)).sum().backward())
        assert (model.running_mean.item(), model.num_batches_tracked.item()) == (dist.get_rank(), 1)

    @distributed(1, backend=None)
    def test_outside_a_group(self):
        model = nn.Linear(1, 1)

        def work(rank):
            model(torch.tensor([float(rank)])).backward()

        with pytest.raises(ValueError, match="world_size"):
            plain_backward(model, work)
        plain_backward(model, work, world_size=4)
        assert model.weight.grad.item() == 1.5


class TestAssertMatchesPlain:
    @distributed([1, 3])
    def test_accepts_data_parallelism_by_hand(self):
        assert_matches_plain(Net, net_loss, wrap=replicate, optimizer=replicated_sgd)

    @pytest.mark.parametrize(("steps", "what"), [(1, "the final `body.0.weight`"), (2, "the loss of step 1")])
    def test_rejects_gradients_that_are_not_averaged(self, steps, what):
        with pytest.raises(AssertionError, match=f"{what} differs from the plain model's"):
            assert_matches_plain(Net, net_loss, steps=steps, wrap=lambda module: module)

    @distributed(2)
    def test_tolerances(self):
        options = {"wrap": replicate, "optimizer": lambda params: replicated_sgd(params, scale=1.001)}
        assert_matches_plain(Net, net_loss, rtol=0.01, atol=0.01, **options)
        with pytest.raises(AssertionError, match="differs"):
            assert_matches_plain(Net, net_loss, **options)

    def test_rejects_other_keys(self):
        with pytest.raises(AssertionError, match=r"extra keys \['module\.body"):
            assert_matches_plain(Net, net_loss, steps=1, wrap=nn.parallel.DistributedDataParallel)

    @pytest.mark.parametrize("bad", [{"steps": 0}, {"rtol": 0.1}, {"wrap": replicate, "transport": "p2p"}])
    def test_bad_argument_is_named(self, bad):
        with pytest.raises(ValueError, match=next(iter(bad))):
            assert_matches_plain(Net, net_loss, **bad)

    @pytest.mark.parametrize("use_orig_params", [False, True])
    def test_wrapper_matches(self, use_orig_params):
        assert_matches_plain(Net, net_loss, world_size=3, use_orig_params=use_orig_params)

    def test_wrapper_with_a_wrong_result_is_rejected(self):
        def wrap(module):
            module.body[0].bias.data += 1
            return fsdp_flat.FullyShardedDataParallel(module)

        with pytest.raises(AssertionError, match="differs from the plain model's"):
            assert_matches_plain(Net, net_loss, wrap=wrap)
