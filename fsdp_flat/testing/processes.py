"""A family of forked processes that cannot outlive its caller.

The caller forks a keeper, and the keeper forks the ranks. The keeper runs no user code and has a session
of its own, so it is still there to clean up after a Ctrl-C or a ``kill -9`` of the caller.
"""

import contextlib
import ctypes
import enum
import gc
import os
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_WIRE = struct.Struct("iii")


class Kind(enum.IntEnum):
    STARTED = 0
    FINISHED = 1
    EXITED = 2


class Event(NamedTuple):
    kind: Kind
    rank: int
    value: int
    """The process id for STARTED. For EXITED the exit status, or minus the number of the signal."""


@dataclass(frozen=True)
class Family:
    folder: Path
    """Scratch space that goes away with the processes."""
    events: int

    def next_event(self, seconds: float) -> Event | None:
        """What happened next, or None if nothing did within `seconds`."""
        if not _readable([self.events], seconds):
            return None
        message = os.read(self.events, _WIRE.size)
        if not message:
            raise RuntimeError("the process that watches over the ranks has died")
        kind, rank, value = _WIRE.unpack(message)
        return Event(Kind(kind), rank, value)


@contextlib.contextmanager
def fork_family(size: int, main: Callable[[int, Path], object]) -> Iterator[Family]:
    """Run ``main(rank, folder)`` in `size` processes, which stay alive until the block is left."""
    folder = Path(tempfile.mkdtemp(prefix="fsdp_flat_"))
    lifeline, keepers_end = socket.socketpair()
    events, report = os.pipe()
    caller = os.getpid()

    def keep() -> None:
        lifeline.close()
        os.close(events)
        _Keeper(caller, keepers_end, report, folder).run(size, main)

    keeper = None
    try:
        try:
            keeper = _fork(keep)
        finally:
            keepers_end.close()
            os.close(report)
        yield Family(folder, events)
    finally:
        # Closing is not enough: anything that the caller has forked meanwhile holds a copy.
        with lifeline, contextlib.suppress(OSError):
            lifeline.shutdown(socket.SHUT_RDWR)
        os.close(events)
        if keeper is not None:
            os.waitpid(keeper, 0)
        shutil.rmtree(folder, ignore_errors=True)


class _Keeper:
    def __init__(self, caller: int, lifeline: socket.socket, report: int, folder: Path) -> None:
        self._caller = caller
        self._lifeline = lifeline
        self._report = report
        self._folder = folder
        self._rank_of: dict[int, int] = {}

    def run(self, size: int, main: Callable[[int, Path], object]) -> None:
        os.setsid()
        if sys.platform == "linux":
            # Orphans become our children, even those that have left their rank's process group.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # A collection in a rank would otherwise write to, and so copy, every page of inherited objects.
        gc.freeze()
        try:
            for rank in range(size):
                self._start(rank, main)
            self._watch()
        finally:
            self._kill_all()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, rank: int, main: Callable[[int, Path], object]) -> None:
        def live() -> None:
            os.setpgid(0, 0)
            self._lifeline.close()
            self._send(Kind.STARTED, rank, os.getpid())
            _kept = main(rank, self._folder)  # no destructor runs for what this refers to
            _flush()
            self._send(Kind.FINISHED, rank, 0)
            # Slower peers would take an exit for a fault.
            while True:
                signal.pause()

        self._rank_of[_fork(live)] = rank

    def _send(self, kind: Kind, rank: int, value: int) -> None:
        # Writes this short are atomic, so one pipe serves all and keeps the order of events.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._report, _WIRE.pack(kind, rank, value))

    def _watch(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A signal to every process by name must not skip the clean-up.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while os.getppid() == self._caller:
            self._reap()
            ready = _readable([self._lifeline.fileno(), woken], 0.5)
            if self._lifeline.fileno() in ready:
                return
            if ready:
                os.read(woken, 4096)

    def _reap(self) -> bool:
        """Report the ranks that have exited, and return whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._rank_of:
                self._send(Kind.EXITED, self._rank_of.pop(pid), os.waitstatus_to_exitcode(status))

    def _kill_all(self) -> None:
        for pid in self._rank_of:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        for pid in self._rank_of:
            os.waitpid(pid, 0)
        self._rank_of.clear()
        # Each round hands us the children of those that it kills.
        while self._reap() and (orphans := _children()):
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
            for pid in orphans:
                os.waitpid(pid, 0)


def _fork(body: Callable[[], None]) -> int:
    _flush()  # or the child would print the buffered text again
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread, and torch's idle pools count.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    # The child shares the caller's stack and exit handlers, and must run neither.
    try:
        body()
        os._exit(0)
    except Exception:
        traceback.print_exc()
        _flush()
    finally:
        os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _readable(descriptors: list[int], seconds: float) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(max(seconds, 0) * 1000)]


def _children() -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            # The name before the fields may itself hold spaces and brackets.
            parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(entry.name))
    return found
