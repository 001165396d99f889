"""What happens inside one rank: its set-up, the user's function, and the record of how that ended."""

import datetime
import enum
import faulthandler
import os
import random
import signal
import sys
import traceback
import unittest
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

STACK_SIGNAL = signal.SIGUSR2
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class Ending(enum.Enum):
    RETURNED = enum.auto()
    RAISED = enum.auto()
    SKIPPED = enum.auto()
    XFAILED = enum.auto()


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    value: Any = None
    summary: str = ""
    traceback: str = ""
    accepted: list[tuple[Any, str]] = field(default_factory=list)
    """The places and new texts of expecttest literals, under ``EXPECTTEST_ACCEPT``."""

    @staticmethod
    def load(folder: Path, rank: int) -> "Outcome":
        # A tensor on an accelerator would initialise it here, and no later fork could use it.
        return torch.load(folder / f"outcome{rank}", map_location="cpu", weights_only=False)

    def save(self, folder: Path, rank: int) -> None:
        torch.save(self, folder / f"outcome{rank}")


def stack_file(folder: Path, rank: int) -> Path:
    """Where the rank writes its stacks, on a crash or on `STACK_SIGNAL`."""
    return folder / f"stack{rank}"


@dataclass(frozen=True)
class Job:
    fn: Callable[[], Any]
    world_size: int
    backend: str | None
    group_timeout: float
    dies: frozenset[int]
    env: Mapping[str, str]

    def main(self, rank: int, folder: Path) -> BaseException | None:
        """Run the job and save its outcome.

        Returns the exception, if any. While that is held so are the objects in its frames, whose
        destructors might close connections and make the peers fail too.
        """
        stacks = os.open(stack_file(folder, rank), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stacks)
        faulthandler.register(STACK_SIGNAL, stacks)
        accepted = _defer_expecttest_edits()
        try:
            self._set_up(rank, folder)
            value = self.fn()
        except BaseException as error:
            _describe(error).save(folder, rank)
            return error
        try:
            Outcome(Ending.RETURNED, value, accepted=accepted).save(folder, rank)
        except Exception as error:
            _describe(TypeError(f"the return value cannot be pickled: {error}")).save(folder, rank)
        return None

    def _set_up(self, rank: int, folder: Path) -> None:
        size = str(self.world_size)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK, OMP_NUM_THREADS="1")
        os.environ.update(self.env)
        # This comes before any tensor work: OpenMP would wait for the threads that the fork left behind.
        torch.set_num_threads(1)
        torch.manual_seed(0)
        random.seed(0)
        if self.backend is None:
            return
        if "nccl" in self.backend and (devices := torch.accelerator.device_count()):
            torch.accelerator.set_device_index(rank % devices)
        store = dist.FileStore(str(folder / "store"), self.world_size)
        dist.init_process_group(
            self.backend,
            store=store,
            rank=rank,
            world_size=self.world_size,
            timeout=datetime.timedelta(seconds=self.group_timeout),
        )
        if self.dies:
            # No rank may die while another is still connecting to it.
            store.set(f"connected{rank}", "")
            store.wait([f"connected{peer}" for peer in range(self.world_size)])


def _describe(error: BaseException) -> Outcome:
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest) or (pytest and isinstance(error, pytest.skip.Exception)):
        return Outcome(Ending.SKIPPED, summary=str(error))
    if pytest and isinstance(error, pytest.xfail.Exception):
        return Outcome(Ending.XFAILED, summary=str(error))
    frames = error.__traceback__.tb_next if error.__traceback__ else None  # the first is the harness's
    first_line = str(error).partition("\n")[0]
    return Outcome(
        Ending.RAISED,
        summary=f"{type(error).__name__}: {first_line}",
        traceback="".join(traceback.format_exception(type(error), error, frames)),
    )


def _defer_expecttest_edits() -> list[tuple[Any, str]]:
    """Collect the edits that expecttest would make to source files, for the caller to make.

    Ranks would race to rewrite one file, and the caller would not learn that its lines have moved.
    """
    edits: list[tuple[Any, str]] = []
    expecttest = sys.modules.get("expecttest")
    if expecttest is not None:
        vars(expecttest)["_accept_output"] = lambda pos, actual, **_: edits.append((pos, actual))
    return edits
