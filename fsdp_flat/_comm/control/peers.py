"""Waiting for the other ranks of a group, and finding out that one is late or dead."""

import contextlib
import functools
import logging
import os
import select
import socket
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NoReturn

from ...errors import RankLostError
from .messages import NOTICE, Inbox, Wire, encode

#: After this long, a rank that waits says so in the log.
PATIENCE_SECONDS = 30.0
_SAME_CALLS = "All ranks must make the same calls, on the same number of batches."
_LOG = logging.getLogger("fsdp_flat")
_ALL: "weakref.WeakSet[Peers]" = weakref.WeakSet()


class Peers:
    """The sockets to and from other ranks. A closed one shows a dead rank at once."""

    def __init__(
        self,
        rank: int,
        outgoing: dict[int, socket.socket],
        incoming: dict[int, socket.socket],
        global_rank: Callable[[int], int],
        timeout: Callable[[], float],
    ) -> None:
        #: Why the group is of no more use, if it is not.
        self.lost: str | None = None
        self._rank, self._global_rank, self._timeout = rank, global_rank, timeout
        self._outboxes = {peer: Wire(peer, link, sending=True) for peer, link in outgoing.items()}
        self._inboxes = {peer: Inbox(peer, link) for peer, link in incoming.items()}
        self._poll = select.poll()
        self._watched: dict[int, Callable[[], None]] = {}
        self._adopted: list[socket.socket] = []
        for inbox in self._inboxes.values():
            self._watch(inbox.link, select.POLLIN, functools.partial(self._receive, inbox))
        _ALL.add(self)

    def drive(self, wire: Wire) -> None:
        """Move the wire's bytes as far as they go now, and the rest whenever this rank waits."""
        wire.advance()
        if wire.busy:
            self.drive_later(wire)
        else:
            self._unwatch(wire.link)

    def drive_later(self, wire: Wire) -> None:
        event = select.POLLOUT if wire.sending else select.POLLIN
        self._watch(wire.link, event, functools.partial(self.drive, wire))

    def adopt(self, links: list[socket.socket]) -> None:
        """Close these links when the ranks regroup, as whatever they carry is then void."""
        self._adopted += links

    def wait_for(self, missing: Callable[[], list[int]], action: str, grace: float = 0.0) -> None:
        """Wait until `missing` lists no more ranks, for as long as they live and the group allows."""
        started, logged = None, False
        while ranks := missing():
            started = started or time.monotonic()
            waited = time.monotonic() - started
            if waited > 0.1 and waited > self._timeout() + grace:
                self._give_up(
                    f"Timed out: {self._names([self._rank])} waited {waited:.0f} s, the process group's "
                    f"timeout, for {self._names(ranks)} after it {action}. {_SAME_CALLS} If a rank is only "
                    "slow, raise the timeout.",
                    died=False,
                )
            if waited > PATIENCE_SECONDS + grace and not logged:
                logged = True
                self.log_wait(ranks, action, waited)
            if notice := self._notice():
                self._give_up(*notice)
            self._pump(0.25)

    def log_wait(self, ranks: Iterable[int], action: str, waited: float, where: str = "") -> None:
        _LOG.warning(
            "fsdp_flat: %s has waited %.0f s for %s%s after it %s, and will wait up to %.0f s. %s The usual "
            "cause is a call such as state_dict() under `if rank == 0:`, or a rank that has run out of "
            "batches. If a rank is only slow, nothing is wrong.",
            *(self._names([self._rank]), waited, self._names(ranks), where, action, self._timeout()),
            _SAME_CALLS,
        )

    def find_loss(self, action: str, seconds: float) -> Callable[[], NoReturn] | None:
        """Look for a dead rank for up to `seconds`. If there is one, return a call that raises."""
        deadline = time.monotonic() + seconds
        while True:
            self._pump(min(0.05, seconds))
            gone = [inbox.peer for inbox in self._inboxes.values() if inbox.closed]
            if gone or self._notice():
                return functools.partial(self._raise_loss, gone, action)
            if time.monotonic() >= deadline:
                return None

    def name_ranks(self, ranks: int) -> str:
        """Words for a set of ranks, which is an integer with a bit for each."""
        members = [rank for rank in range(ranks.bit_length()) if ranks >> rank & 1]
        listed = ", ".join(str(self._global_rank(rank)) for rank in members[:8])
        more = f" and {len(members) - 8} more" if len(members) > 8 else ""
        return f"rank{'s' * (len(members) > 1)} {listed}{more}"

    def close(self, reason: str) -> None:
        self.lost = reason
        self._close_adopted()
        for each in self._outboxes, self._inboxes:
            for box in each.values():
                box.link.close()

    def _send(self, outboxes: Iterable[Wire], message: memoryview) -> None:
        for outbox in outboxes:
            outbox.add(message)
            self.drive(outbox)

    def _notice(self) -> tuple[str, bool] | None:
        """Why a peer has given up, and whether that was for a death."""
        for inbox in self._inboxes.values():
            if NOTICE in inbox.messages:
                return inbox.messages[NOTICE]
        return None

    def _pump(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            self._watched[descriptor]()

    def _receive(self, inbox: Inbox) -> None:
        inbox.receive()
        if inbox.closed:
            self._unwatch(inbox.link)

    def _watch(self, link: socket.socket, event: int, ready: Callable[[], None]) -> None:
        self._watched[link.fileno()] = ready
        self._poll.register(link, event)

    def _unwatch(self, link: socket.socket) -> None:
        if link.fileno() in self._watched:
            with contextlib.suppress(KeyError):  # Ctrl-C came between the two steps, here or in `_watch`
                self._poll.unregister(link)
            del self._watched[link.fileno()]

    def _close_adopted(self) -> None:
        for link in self._adopted:
            self._unwatch(link)
            link.close()
        self._adopted = []

    def _raise_loss(self, gone: list[int], action: str) -> NoReturn:
        if notice := self._notice():  # the first cause, which may be why these ranks left
            self._give_up(*notice)
        self._give_up(
            f"Lost {self._names(gone)}: it died or exited while {self._names([self._rank])} waited for it "
            f"after it {action}. Its own log has the cause. If it ended normally, it ran fewer batches or "
            "calls than the other ranks.",
            died=True,
        )

    def _give_up(self, reason: str, died: bool) -> NoReturn:
        """Tell the ranks that wait for this one. After a death they may be in any of its groups."""
        for peers in list(_ALL) if died else [self]:
            if peers._outboxes and not peers.lost:
                peers.lost = reason
                peers._send(peers._outboxes.values(), encode(NOTICE, (reason, died)))
        raise RankLostError(reason)

    def _names(self, ranks: Iterable[int]) -> str:
        return self.name_ranks(sum(1 << rank for rank in set(ranks)))


def _close_in_child() -> None:
    # A data loader's worker that kept the sockets open would hide its parent's death.
    for peers in list(_ALL):
        peers.close("A forked process cannot use the sharded models of its parent.")


os.register_at_fork(after_in_child=_close_in_child)
