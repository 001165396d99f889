"""Which call of this package is running, and on which thread.

Ranks must make their calls in one order, which two threads cannot promise. So one call runs at a time, with
the calls inside it, and a call from another thread is refused before it has touched anything.

A turn is never handed back, because Ctrl-C could skip the line that does so. Instead it comes with a test
of whether its call is still running, which rests on something that Python cannot skip: a lock that a
`with` statement holds, or an object that autograd keeps.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

from .._base import _torch
from .._comm import own_rank


class Turn(NamedTuple):
    call: str
    thread: threading.Thread
    is_running: Callable[[], bool]
    #: What to call if it succeeds. None for a forward or a backward.
    endings: list[Callable[[], None]] | None


class Turns:
    def __init__(self) -> None:
        self._last: Turn | None = None
        self._taking = threading.RLock()  # reentrant, as a signal handler may run while it is held
        #: The thread of the last forward, if that ran on an accelerator. There a backward runs on
        #: autograd's own threads, which act for this one.
        self.behind_autograd: threading.Thread | None = None

    @property
    def current(self) -> Turn | None:
        turn = self._last
        return turn if turn is not None and turn.is_running() else None

    def caller(self) -> threading.Thread:
        """The program's thread on whose behalf this one runs."""
        if self.behind_autograd is not None and _torch.in_backward():
            return self.behind_autograd
        return threading.current_thread()

    def take(
        self, call: str, is_running: Callable[[], bool], endings: list[Callable[[], None]] | None = None
    ) -> Turn | None:
        """Begin a turn. If the caller is already inside one, return that instead."""
        thread = self.caller()
        with self._taking:
            turn = self.current
            if turn is None:
                self._last = Turn(call, thread, is_running, endings)
            elif turn.thread is not thread:
                raise RuntimeError(
                    f"On rank {own_rank()}, {call} on thread {thread.name!r} cannot run during "
                    f"{turn.call} on another thread, {turn.thread.name!r}. The ranks could not keep such "
                    "calls in one order, so make them from one thread at a time."
                )
            return turn


TURNS = Turns()
