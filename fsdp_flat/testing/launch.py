"""Run a function or a pytest test on local ranks, and turn what became of them into one result."""

import contextlib
import functools
import importlib
import inspect
import math
import os
import signal
import sys
import time
import unittest
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from fsdp_flat.testing.processes import Family, Kind, fork_family
from fsdp_flat.testing.rank import STACK_SIGNAL, Ending, Job, Outcome, stack_file

# By default `torch.cuda.is_available()` starts the driver, after which no forked rank can use it. This
# makes it ask NVML instead, so it is safe in a `skipif`.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

# A peer can notice a crash, and raise, a moment before the crash itself is reported.
_GRACE_SECONDS = 0.3
_STACK_SECONDS = 2.0

_FORK_SYMPTOMS = ("in forked subprocess", "fork-based multiprocessing", "CUDA error: initialization error")
_FORK_CURE = (
    "Ranks are forked, so on a machine with an accelerator the process that starts them must not have used "
    "it, nor run a backward pass (even on the CPU), in this test or an earlier one. Move such code into a "
    "rank, with run(fn, world_size=1) or @distributed(world_size=1), and import fsdp_flat.testing before "
    "calling torch.cuda.is_available()."
)


class RankFailure(AssertionError):
    """A rank raised, crashed or hung. `rank` is the one that failed first, or None for a hang."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def run(
    fn: Callable[..., Any],
    world_size: int = 2,
    *,
    args: Sequence[Any] = (),
    timeout: float = 60.0,
    backend: str | None = "gloo",
    dies: Collection[int] = (),
    group_timeout: float | None = None,
    env: Mapping[str, str] | None = None,
) -> list[Any]:
    """Call ``fn(*args)`` on `world_size` new local ranks, and return what each returned.

    Each rank has the default process group on the loopback interface, torchrun's rank and size variables,
    one thread and seed 0. Ranks are forked, so `fn` and `args` may be anything. Return values are pickled,
    and their tensors arrive on the CPU. No process outlives the call.

    For ranks to use an accelerator, the calling process must not have used it or run a backward pass.

    Args:
        timeout: Seconds after which the run counts as hung, and fails with every rank's stack.
        backend: That of the process group, or None for no group. With NCCL each rank selects its device.
        dies: Ranks that `fn` kills on purpose. The result of one that died is None.
        group_timeout: The process group's timeout in seconds. By default it is longer than `timeout`.
        env: More environment variables for the ranks.

    Raises:
        RankFailure: With the traceback, signal or stacks of the first cause.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, got {world_size!r}")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
    if not set(dies) <= set(range(world_size)):
        raise ValueError(f"dies must list ranks below {world_size}, got {dies!r}")
    if dist.is_initialized():
        raise RuntimeError(
            "run() cannot fork ranks from a process that has a process group. "
            "Call it outside any rank, or after torch.distributed.destroy_process_group()."
        )
    # Every optimizer imports this, which takes a second or more. Forked ranks inherit it.
    importlib.import_module("torch._dynamo")

    if group_timeout is None:
        group_timeout = timeout + 60
    job = Job(functools.partial(fn, *args), world_size, backend, group_timeout, frozenset(dies), env or {})
    with fork_family(world_size, job.main) as family:
        ranks = _Ranks(family, job)
        ranks.wait(timeout)
        return ranks.results(timeout)


def distributed(world_size: int | Sequence[int] | Callable[..., Any] = 2, **options: Any) -> Any:
    """Make a pytest test run its body on local ranks. `options` are those of `run`.

    A list of sizes gives one test for each. Fixtures are made once, and every rank gets a forked copy, so
    ranks share a ``tmp_path``. A test with an argument called ``world_size`` is given the size.
    """
    if callable(world_size):
        return distributed(**options)(world_size)
    inspect.signature(run).bind(None, **options)  # a misspelt option fails when tests are collected
    fixed = world_size if isinstance(world_size, int) else None

    def decorate(test: Callable[..., Any]) -> Callable[..., None]:
        signature = inspect.signature(test)

        @functools.wraps(test)
        def on_ranks(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            size = kwargs.pop("world_size", fixed)
            if "world_size" in signature.parameters:
                kwargs["world_size"] = size
            run(functools.partial(test, *args, **kwargs), size, **options)

        # pytest reads the signature to decide which fixtures and parameters to pass.
        parameters = [p for p in signature.parameters.values() if p.name != "world_size"]
        if fixed is None:
            parameters.append(inspect.Parameter("world_size", inspect.Parameter.KEYWORD_ONLY))
        vars(on_ranks)["__signature__"] = signature.replace(parameters=parameters)
        if fixed is not None:
            return on_ranks
        parametrize = importlib.import_module("pytest").mark.parametrize
        return parametrize("world_size", world_size, ids="world{}".format)(on_ranks)

    return decorate


class _Ranks:
    """What the caller knows of its ranks. Outcomes and exits are in the order in which they happened."""

    def __init__(self, family: Family, job: Job) -> None:
        self._family = family
        self._job = job
        self._pids: dict[int, int] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._exits: dict[int, int] = {}

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._running() and not self._crashed():
            event = self._family.next_event(deadline - time.monotonic())
            if event is None:
                return
            if event.kind is Kind.STARTED:
                self._pids[event.rank] = event.value
            elif event.kind is Kind.EXITED:
                self._exits[event.rank] = event.value
            else:
                outcome = self._outcomes[event.rank] = Outcome.load(self._family.folder, event.rank)
                if outcome.ending is not Ending.RETURNED:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    def results(self, timeout: float) -> list[Any]:
        __tracebackhide__ = True
        if crashed := self._crashed():
            raise self._failure(crashed[0], self._crash_report(crashed[0]))
        if raised := self._ended(Ending.RAISED):
            raise self._failure(raised[0], f"raised:\n\n{self._outcomes[raised[0]].traceback}")
        if xfailed := self._ended(Ending.XFAILED):
            sys.modules["pytest"].xfail(self._outcomes[xfailed[0]].summary)
        if skipped := self._ended(Ending.SKIPPED):
            reason = self._outcomes[skipped[0]].summary
            pytest = sys.modules.get("pytest")
            raise pytest.skip.Exception(reason) if pytest else unittest.SkipTest(reason)
        if self._running():
            raise RankFailure(self._hang_report(timeout))
        for outcome in self._outcomes.values():
            for position, text in outcome.accepted:
                _accept(position, text)
        return [self._outcomes[r].value if r in self._outcomes else None for r in range(self._job.world_size)]

    def _running(self) -> list[int]:
        return [r for r in range(self._job.world_size) if r not in self._outcomes and r not in self._exits]

    def _crashed(self) -> list[int]:
        return [rank for rank in self._exits if rank not in self._job.dies]

    def _ended(self, ending: Ending) -> list[int]:
        return [rank for rank, outcome in self._outcomes.items() if outcome.ending is ending]

    def _failure(self, rank: int, what: str) -> RankFailure:
        parts = [f"rank {rank} of {self._job.world_size} {what}".rstrip()]
        if any(symptom in what for symptom in _FORK_SYMPTOMS):
            parts.append(_FORK_CURE)
        if others := [other for other in self._ended(Ending.RAISED) if other != rank]:
            parts.append("\n".join(f"(rank {r} also raised {self._outcomes[r].summary})" for r in others))
        return RankFailure("\n\n".join(parts), rank)

    def _stack(self, rank: int) -> str:
        path = stack_file(self._family.folder, rank)
        return path.read_text(errors="replace") if path.exists() else ""

    def _crash_report(self, rank: int) -> str:
        status = self._exits[rank]
        if status >= 0:
            return f"exited with status {status} before the run was over"
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return f"was killed by {name}\n\n{self._stack(rank)}"

    def _hang_report(self, timeout: float) -> str:
        running = self._running()
        for rank in self._pids.keys() & running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], STACK_SIGNAL)
        # A dump has no end mark, so read until every rank's has begun and stopped growing.
        stacks: dict[int, str] = {}
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            before, stacks = stacks, {rank: self._stack(rank) for rank in running}
            if stacks == before and all(stacks.values()):
                break
        parts = [f"the ranks did not finish within {timeout:g} s"]
        for rank in range(self._job.world_size):
            if rank in running:
                parts.append(f"rank {rank} is still running:\n{_user_frames(stacks[rank]) or 'no stack'}")
            else:
                parts.append(f"rank {rank} has {'died' if rank in self._exits else 'returned'}")
        return "\n\n".join(parts)


_accepted: dict[str, str] = {}


def _accept(position: Any, text: str) -> None:
    """Rewrite an expecttest literal, once. Its own check for repeats fails after lines have moved."""
    place = f"{position.filename}:{position.lineno}"
    if place not in _accepted:
        _accepted[place] = text
        sys.modules["expecttest"].assert_expected_inline(text, None, pos=position)
    elif _accepted[place] != text:
        raise AssertionError(f"{place} cannot expect both {_accepted[place]!r} and {text!r}")


def _user_frames(dump: str) -> str:
    """Cut the frames that a rank inherited from the caller off the main thread's stack, which is last."""
    own, found, _ = dump.rpartition(f'  File "{Job.main.__code__.co_filename}"')
    return (own if found else dump).rstrip()
