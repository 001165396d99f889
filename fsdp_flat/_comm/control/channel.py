"""The side channel on which the ranks of a group check that they are doing the same thing.

Ranks go through numbered rounds. In each, a rank says what it has done since the last one. A round
is posted without waiting and collected later, so it doubles as the signal that data is ready. A
closed socket shows a dead rank at once.

Ranks get back in step like this. One that raises an exception posts that as its round (`fail`), and
collects it only in its next call (`recover`), so that no wait can hide the exception. Whoever
collects a round whose journals differ voids all open rounds, begins a new epoch, and posts whether
the mismatch took it by surprise. A rank that failed raises again only if some rank was surprised.
"""

import collections
import contextlib
import functools
import itertools
import os
import select
import socket
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

from ...errors import OutOfStepError, RankError, RankLostError
from .links import stages
from .messages import NOTICE, Inbox, encode

_OUT_OF_STEP = "The ranks are out of step: "
_CHANNELS: "weakref.WeakSet[Channel]" = weakref.WeakSet()
#: The round in which this rank said that it had failed, and whether it knew of a mismatch by then.
_FAILURES: "dict[Channel, tuple[Round, bool]]" = {}
#: A rank in a later stage may be waiting for one that itself waits, and that one should speak first.
_RELAY_SECONDS = 3.0


class Round:
    """What the ranks said in one round. A set of ranks is an integer with a bit for each."""

    __slots__ = ("bits", "done", "error", "journals", "label", "values")

    def __init__(self, journal: tuple[str, ...], value: Hashable, bits: int, me: int) -> None:
        self.label = journal[-1]
        self.journals = {journal: me}
        self.values: dict[Any, int] = {value: me}  #: the ranks that gave each value
        self.bits = bits  #: the OR over all ranks
        self.done = False
        self.error: RankError | None = None

    def merge(self, journals: dict[Any, int], values: dict[Any, int], bits: int) -> None:
        for mine, theirs in (self.journals, journals), (self.values, values):
            for key, ranks in theirs.items():
                mine[key] = mine.get(key, 0) | ranks
        self.bits |= bits

    def value_of(self, rank: int) -> Any:
        return next(value for value, ranks in self.values.items() if ranks >> rank & 1)


class Channel:
    """With no links it is a channel for one rank, on which every round passes at once."""

    def __init__(
        self,
        rank: int,
        outgoing: dict[int, socket.socket],
        incoming: dict[int, socket.socket],
        size: int,
        global_rank: Callable[[int], int],
        timeout: Callable[[], float],
    ) -> None:
        #: Grows when the ranks are found out of step, which voids all rounds under way.
        self.epoch = 0
        self._rank, self._global_rank, self._timeout = rank, global_rank, timeout
        self._outgoing = list(outgoing.values())
        self._inboxes = [Inbox(peer, link) for peer, link in incoming.items()]
        by_peer = {inbox.peer: inbox for inbox in self._inboxes}
        self._stages = [
            ([outgoing[(rank + d) % size] for d in stage], [by_peer[(rank - d) % size] for d in stage])
            for stage in (stages(size) if outgoing else [])
        ]
        self._poll = select.poll()
        self._watched: dict[int, Callable[[], None]] = {}
        self._adopted: list[socket.socket] = []
        for inbox in self._inboxes:
            self.watch(inbox.link, select.POLLIN, functools.partial(self._read, inbox))
        self._journal: list[str] = []
        self._repeats: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._open: collections.deque[Round] = collections.deque()
        self._lost: str | None = None
        self._notice: tuple[str, bool] | None = None
        self.last_mismatch = ""
        #: The other channels of a mesh. Their ranks must hear of a mismatch here, or would wait for ever.
        self.neighbours: dict[Channel, None] = {}
        self._regrouped: Round | None = None  # the first round after a mismatch
        _CHANNELS.add(self)

    def note(self, action: str) -> None:
        """Add an action, in the past tense, to what the next round compares."""
        if self._stages:
            self._journal.append(action)

    def note_once(self, action: str) -> None:
        """For an action that ranks may repeat unequally often."""
        if action not in self._journal:
            self.note(action)

    def note_on(self, subject: object, action: str) -> None:
        """For an action that ranks may do to unequally many subjects, but to each equally often."""
        if self._stages:
            times = self._repeats[subject] = self._repeats.get(subject, 0) + 1
            self.note_once(action if times == 1 else f"{action} ({times} times)")

    def post(self, action: str, *, bits: int = 0, value: Hashable = None) -> Round:
        """Start a round. `value` may differ between ranks, and is made of built-in types."""
        if self._lost:
            raise RankLostError(self._lost)
        posted = Round((*self._journal, action), value, bits, 1 << self._rank)
        if self._stages:
            self._journal.clear()
            self._repeats.clear()
            self._open.append(posted)
            self._send(self._stages[0][0], (self.epoch, posted.journals, posted.values, bits))
        else:
            posted.done = True
        return posted

    def collect(self, wanted: Round) -> Round:
        """Wait until all ranks have posted this round. Raises if they did different things."""
        while not wanted.done:
            if wanted.error or self._lost:
                raise wanted.error or RankLostError(self._lost)
            self._finish(self._open[0])
        return wanted

    def collect_before(self, latest: Round) -> None:
        """Collect every round that was posted before this one."""
        while self._open and self._open[0] is not latest:
            self.collect(self._open[0])

    def agree(self, action: str, *, bits: int = 0, value: Hashable = None) -> Round:
        """A whole round, and so a barrier."""
        return self.collect(self.post(action, bits=bits, value=value))

    def fail(self, action: str, *, mismatched: bool = False) -> None:
        """Tell the other ranks that this one has given up what it was doing. `recover` must follow."""
        if self._stages and not self._lost and self not in _FAILURES:
            _FAILURES[self] = self.post(action), mismatched

    def _recover(self, failure: Round, mismatched: bool) -> bool:
        """Whether this rank has yet to be told of a mismatch."""
        with contextlib.suppress(RankLostError):  # the next round raises it again
            try:
                self.collect(failure)
            except OutOfStepError:
                assert self._regrouped is not None
                return not mismatched and bool(self.collect(self._regrouped).bits)
        return False

    def _tell_neighbours(self) -> None:
        story = self.last_mismatch.removeprefix(_OUT_OF_STEP).partition(". All ranks")[0]
        for channel in self.neighbours:
            channel.fail(f"stopped because {story}", mismatched=True)

    def find_loss(self, action: str, seconds: float) -> Callable[[], NoReturn] | None:
        """Look for a dead rank for up to `seconds`. If there is one, return a call that raises."""
        deadline = time.monotonic() + seconds
        while True:
            self._pump(min(0.05, seconds))
            gone = [inbox.peer for inbox in self._inboxes if inbox.closed]
            if gone or self._notice:
                return functools.partial(self._raise_loss, gone, action)
            if time.monotonic() >= deadline:
                return None

    def watch(self, link: socket.socket, event: int, ready: Callable[[], None]) -> None:
        """While this rank waits, call `ready` whenever `poll` reports the event for the link."""
        self._poll.register(link, event)
        self._watched[link.fileno()] = ready

    def unwatch(self, link: socket.socket) -> None:
        if self._watched.pop(link.fileno(), None):
            self._poll.unregister(link)

    def adopt(self, links: list[socket.socket]) -> None:
        """Close these links when the epoch ends, as whatever they carry is then void."""
        self._adopted += links

    def wait_for(self, missing: Callable[[], list[int]], action: str, grace: float = 0.0) -> None:
        """Wait until `missing` lists no more ranks, for as long as they live and the group allows."""
        started = None
        while ranks := missing():
            if started is None:
                started = time.monotonic()
            elif (waited := time.monotonic() - started) > 0.1 and waited > self._timeout() + grace:
                self._give_up(
                    f"Timed out: {self._names([self._rank])} waited {waited:.0f} s, the process group's "
                    f"timeout, for {self._names(ranks)} after it {action}. All ranks must make the same "
                    "calls, on the same number of batches. If a rank is only slow, raise the timeout.",
                    died=False,
                )
            if self._notice:
                self._give_up(*self._notice)
            self._pump(0.25)

    def explain_break(self, ranks: list[int], epoch: int, action: str) -> NoReturn:
        """Raise for adopted links that have closed: the ranks were out of step, or these have died."""
        if self.epoch == epoch and self._open:
            self.collect(self._open[-1])
        if self.epoch != epoch:
            raise OutOfStepError(self.last_mismatch)
        self._pump(0)
        self._raise_loss(ranks, action)

    def name_ranks(self, ranks: int) -> str:
        members = [rank for rank in range(ranks.bit_length()) if ranks >> rank & 1]
        listed = ", ".join(str(self._global_rank(rank)) for rank in members[:8])
        more = f" and {len(members) - 8} more" if len(members) > 8 else ""
        return f"rank{'s' * (len(members) > 1)} {listed}{more}"

    def close(self, reason: str) -> None:
        self._lost = reason
        self._close_adopted()
        for link in *self._outgoing, *(inbox.link for inbox in self._inboxes):
            link.close()

    def _finish(self, current: Round) -> None:
        for stage, (targets, sources) in enumerate(self._stages):
            if stage:
                self._send(targets, (self.epoch, current.journals, current.values, current.bits))
            self._await(sources, current.label, stage * _RELAY_SECONDS)
            if self._notice and not self._notice[1]:  # the others have stopped waiting for this rank
                self._give_up(*self._notice)
            for inbox in sources:
                current.merge(*inbox.messages.popleft()[1:])
        if len(current.journals) == 1:
            self._open.popleft().done = True
        else:
            self._begin_epoch(self._explain(current.journals))

    def _begin_epoch(self, mismatch: str) -> None:
        self.last_mismatch = mismatch
        self._close_adopted()
        error = OutOfStepError(self.last_mismatch)
        for voided in self._open:
            voided.error = error
        self._open.clear()
        self._journal.clear()
        self.epoch += 1
        surprised = self not in _FAILURES
        self._regrouped = self.post("found the ranks out of step", bits=surprised)
        if surprised:
            self._tell_neighbours()

    def _await(self, sources: list[Inbox], action: str, grace: float) -> None:
        def missing() -> list[int]:
            late = [inbox for inbox in sources if not inbox.has(self.epoch)]
            # A rank that has said its part of this round and then left has done no harm yet.
            if gone := [inbox.peer for inbox in late if inbox.closed]:
                self._raise_loss(gone, action)
            return [inbox.peer for inbox in late]

        self.wait_for(missing, action, grace)

    def _pump(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            self._watched[descriptor]()

    def _read(self, inbox: Inbox) -> None:
        inbox.read()
        self._notice = self._notice or inbox.notice
        if inbox.closed:
            self.unwatch(inbox.link)

    def _close_adopted(self) -> None:
        while self._adopted:
            self.unwatch(self._adopted[-1])
            self._adopted.pop().close()

    def _send(self, links: Iterable[socket.socket], message: tuple[Any, ...]) -> None:
        data = encode(message)
        for link in links:
            rest, deadline = data, None
            while rest:
                try:
                    rest = rest[link.send(rest) :]
                except BlockingIOError:
                    deadline = deadline or time.monotonic() + self._timeout()
                    if time.monotonic() > deadline:
                        break  # collecting the round says who is missing
                    self._pump(0.005)  # the peer may be stuck sending to us
                except OSError:
                    break  # the peer is gone, which collecting the round reports

    def _raise_loss(self, gone: list[int], action: str) -> NoReturn:
        if self._notice:  # the first cause, which may be why these ranks left
            self._give_up(*self._notice)
        self._give_up(
            f"Lost {self._names(gone)}: it died or exited while {self._names([self._rank])} waited for it "
            f"after it {action}. Its own log has the cause. If it ended normally, it ran fewer batches or "
            "calls than the other ranks.",
            died=True,
        )

    def _give_up(self, reason: str, died: bool) -> NoReturn:
        """Tell the ranks that wait for this one. After a death they may be in any of its groups."""
        for channel in list(_CHANNELS) if died else [self]:
            if channel._outgoing and not channel._lost:
                channel._lost = reason
                with contextlib.suppress(RankError):
                    channel._send(channel._outgoing, (NOTICE, reason, died))
        raise RankLostError(reason)

    def _explain(self, journals: dict[tuple[str, ...], int]) -> str:
        columns = enumerate(itertools.zip_longest(*journals))
        at = next(index for index, actions in columns if len(set(actions)) > 1)
        did: dict[str, int] = {}
        for journal, ranks in sorted(journals.items(), key=lambda item: item[1] & -item[1]):
            action = journal[min(at, len(journal) - 1)]
            did[action] = did.get(action, 0) | ranks
        story = ", while ".join(f"{self.name_ranks(ranks)} {action}" for action, ranks in did.items())
        return (
            f"{_OUT_OF_STEP}{story}. All ranks must make the same calls, and run the same "
            "units in the same order, on the same number of batches."
        )

    def _names(self, ranks: list[int]) -> str:
        return self.name_ranks(sum(1 << rank for rank in set(ranks)))


def recover() -> None:
    """Hear what the other ranks did while this one failed. Raises unless they all failed too."""
    untold = []
    for channel, failure in list(_FAILURES.items()):
        if channel._recover(*failure):
            untold.append(channel)
    settled = set(_FAILURES)
    _FAILURES.clear()
    if untold:
        if not untold[0].neighbours.keys() <= settled:
            untold[0]._tell_neighbours()
        raise OutOfStepError(untold[0].last_mismatch)


def _close_in_child() -> None:
    # A data loader's worker that kept the sockets open would hide its parent's death.
    for channel in list(_CHANNELS):
        channel.close("A forked process cannot use the sharded models of its parent.")


os.register_at_fork(after_in_child=_close_in_child)
