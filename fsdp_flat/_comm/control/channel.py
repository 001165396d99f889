"""The side channel on which the ranks of a group check that they are doing the same thing.

Ranks go through numbered rounds. In each, a rank sends its journal: what it has done since the last one. A
round is posted without waiting and collected later, so it doubles as the signal that data is ready.

Ranks get back in step by beginning a new epoch, which voids all rounds and transfers under way:

1. A rank that raises an exception posts that as its round (`fail`), and waits for nothing, so that no hang
   can hide the exception. The others go on until they collect that round, or any whose journals differ.
2. Every rank then posts a greeting, the first round of the next epoch. It says whether the mismatch took
   the rank by surprise, how often it has updated its weights, and which collectives it has launched.
3. Each rank's next call collects the greetings (`regroup`). A rank that failed raises again only if some
   rank was surprised, so that every rank's program hears of the mismatch.

The channels of a mesh do this together, or their ranks could wait for each other in a circle.

Ctrl-C may come anywhere here. So each step can be repeated, and what must change together changes in one
assignment: Python runs signal handlers only at calls and at the end of a loop's body.
"""

import contextlib
import itertools
import socket
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn, Protocol

from ..._base import _torch
from ...errors import OutOfStepError, RankLostError
from .links import stages
from .messages import NOTICE, Inbox, Wire, encode
from .peers import Peers

_OUT_OF_STEP = "The ranks are out of step: "
#: A rank in a later stage may be waiting for one that itself waits, and that one should speak first.
_RELAY_SECONDS = 3.0
#: The channels that must regroup, in the order in which they found out.
_APART: "dict[Channel, _Regrouping]" = {}
#: The channels on which a round was posted since `regroup_all`.
_USED: "dict[Channel, None]" = {}


class Round:
    """What the ranks said in one round. A set of ranks is an integer with a bit for each."""

    __slots__ = ("bits", "done", "journals", "key", "label", "sent", "then", "threaded", "values")

    def __init__(
        self, key: tuple[int, int], journal: tuple[str, ...], value: Hashable, bits: int, me: int
    ) -> None:
        self.key = key  #: its epoch, and its number in that
        self.label = journal[-1]
        self.journals = {journal: me}
        self.values: dict[Any, int] = {value: me}  #: the ranks that gave each value
        self.bits = bits  #: the OR over all ranks
        #: The ranks that posted it from another of the program's threads than the main one.
        self.threaded = 0 if _torch.in_backward() or _on_main_thread() else me
        self.sent = 0  #: in how many stages
        self.done = False
        self.then: Callable[[], None] | None = None

    def merge(self, journals: dict[Any, int], values: dict[Any, int], bits: int, threaded: int) -> None:
        for mine, theirs in (self.journals, journals), (self.values, values):
            for key, ranks in theirs.items():
                mine[key] = mine.get(key, 0) | ranks
        self.bits |= bits
        self.threaded |= threaded

    def value_of(self, rank: int) -> Any:
        return next(value for value, ranks in self.values.items() if ranks >> rank & 1)


class Backlog(Protocol):
    """Collectives that a rank has launched without waiting for the others."""

    def report(self, in_mesh: bool) -> Hashable: ...

    def catch_up(self, reports: list[Any]) -> bool:
        """Launch what other ranks have and this one has not. All return False if that cannot be done."""


class _Regrouping(NamedTuple):
    greeting: Round
    #: The round in which this rank said that it had failed. None if it was surprised on this channel.
    failure: Round | None
    #: Whether this rank has found a mismatch, here or on another channel, and so has raised for it.
    surprised: bool


class Channel(Peers):
    """With no links it is a channel for one rank, on which every round passes at once."""

    def __init__(
        self,
        rank: int,
        outgoing: dict[int, socket.socket],
        incoming: dict[int, socket.socket],
        size: int,
        global_rank: Callable[[int], int],
        timeout: Callable[[], float],
        backlog: Backlog,
    ) -> None:
        super().__init__(rank, outgoing, incoming, global_rank, timeout)
        self.epoch = 0
        self.last_mismatch = ""
        #: The ranks that were found to have missed an update of the weights, and that update. The next
        #: update clears it.
        self.missed_update: tuple[str, str] | None = None
        #: The other channels of a mesh.
        self.neighbours: dict[Channel, None] = {}
        self._stages = [
            (
                [self._outboxes[(rank + distance) % size] for distance in stage],
                [self._inboxes[(rank - distance) % size] for distance in stage],
            )
            for stage in (stages(size) if outgoing else [])
        ]
        self._backlog = backlog
        self._journal: list[str] = []
        self._repeats: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._updates = 0, ""  # how many there were in this epoch, and the last
        self._open: dict[int, Round] = {}  # posted and not yet collected, by number
        self._posted = 0

    # The journal

    def note(self, action: str) -> None:
        """Add an action, in the past tense, to what the next round compares."""
        if self._stages:
            self._journal.append(action)

    def note_once(self, action: str) -> None:
        """For an action that ranks may repeat unequally often."""
        if action not in self._journal:
            self.note(action)

    def note_update(self, subject: object, action: str) -> None:
        """For a finished change of the weights.

        Ranks may have unequally many subjects, such as optimizers, but must update each equally often.
        """
        if self._stages:
            times = self._repeats[subject] = self._repeats.get(subject, 0) + 1
            entry = action if times == 1 else f"{action} ({times} times)"
            if entry not in self._journal:
                self._updates, self.missed_update = (self._updates[0] + 1, action), None
                self._journal.append(entry)

    # Rounds

    def post(
        self, action: str, *, bits: int = 0, value: Hashable = None, then: Callable[[], None] | None = None
    ) -> Round:
        """Start a round. `value` may differ between ranks, and is made of built-in types.

        If the ranks agree, `then` is called when the round is collected, even by a later call after an
        exception. The other ranks may count on that. If it is cut short, it is called again.
        """
        self.check_ready()
        posted = self._next_round(action, value, bits)
        if not self._stages:
            posted.done = True
            if then is not None:
                then()
            return posted
        posted.then, _USED[self] = then, None
        self._open[self._posted], self._posted, self._journal = posted, self._posted + 1, []
        self._repeats.clear()
        self._send_stage(posted, 0)
        return posted

    def collect(self, wanted: Round) -> Round:
        """Wait until all ranks have posted this round. Raises if they did different things."""
        while not wanted.done:
            if wanted.key[0] != self.epoch:
                raise OutOfStepError(self.last_mismatch)
            if self.lost:
                raise RankLostError(self.lost)
            self._finish(next(iter(self._open.values())))
        return wanted

    def collect_before(self, latest: Round) -> None:
        """Collect every round that was posted before this one."""
        if before := self._open.get(latest.key[1] - 1):
            self.collect(before)

    def agree(self, action: str, *, bits: int = 0, value: Hashable = None) -> Round:
        """A whole round, and so a barrier."""
        return self.collect(self.post(action, bits=bits, value=value))

    def explain_break(self, ranks: list[int], epoch: int, action: str) -> NoReturn:
        """Raise for adopted links that have closed: the ranks were out of step, or these have died."""
        if self.epoch == epoch and self._open:
            self.collect(self._open[self._posted - 1])
        if self.epoch != epoch:
            raise OutOfStepError(self.last_mismatch)
        self._pump(0)
        self._raise_loss(ranks, action)

    def _next_round(self, action: str, value: Hashable = None, bits: int = 0) -> Round:
        return Round((self.epoch, self._posted), (*self._journal, action), value, bits, 1 << self._rank)

    def _send_stage(self, current: Round, stage: int) -> None:
        if current.sent <= stage:
            content = current.journals, current.values, current.bits, current.threaded
            self._send(self._stages[stage][0], encode(current.key, content))
            current.sent = stage + 1

    def _finish(self, current: Round) -> None:
        for stage, (targets, sources) in enumerate(self._stages):
            self._send_stage(current, stage)
            self._await(current, targets, sources, stage * _RELAY_SECONDS)
            for inbox in sources:
                if (notice := inbox.messages.get(NOTICE)) and not notice[1]:  # it has stopped waiting
                    self._give_up(*notice)
                current.merge(*inbox.messages[current.key])
        if len(current.journals) > 1:
            self._begin_epoch(current)
            return
        if current.then is not None:
            current.then()
        current.done, current.then = True, None
        del self._open[current.key[1]]
        for inbox in self._inboxes.values():
            del inbox.messages[current.key]

    def _await(self, current: Round, targets: list[Wire], sources: list[Inbox], grace: float) -> None:
        def missing() -> list[int]:
            late = [inbox for inbox in sources if not inbox.has(current.key)]
            # A rank that has said its part of this round and then left has done no harm yet.
            if gone := [inbox.peer for inbox in late if inbox.closed]:
                self._raise_loss(gone, current.label)
            # A long message moves only while this rank waits, so that must be here.
            return [inbox.peer for inbox in late] or [outbox.peer for outbox in targets if outbox.busy]

        self.wait_for(missing, current.label, grace)

    # Getting back in step

    def fail(self, action: str, *, surprised: bool = False) -> None:
        """Tell the other ranks that this one has given up what it was doing. It waits for none."""
        if not self._stages or self.lost:
            return
        if self not in _APART:
            failure = self._next_round(action)
            apart = _Regrouping(self._greeting(surprised), failure, surprised)
            self._open[self._posted], self._posted, _APART[self] = failure, self._posted + 1, apart
        # The greeting goes now, as this rank's next call may come only when others have caught up with it.
        for each in *self._open.values(), _APART[self].greeting:
            self._send_stage(each, 0)
        for channel in self.neighbours:
            if channel not in _APART:
                channel.fail(action, surprised=surprised)

    def check_ready(self) -> None:
        """Before anything new is started, which may be by a call that has caught an exception."""
        if self in _APART:
            regroup_all()
        if self.lost:
            raise RankLostError(self.lost)

    def _greeting(self, surprised: bool) -> Round:
        said = self._updates, self._backlog.report(any(each._stages for each in self.neighbours))
        return Round((self.epoch + 1, 0), ("found the ranks out of step",), said, surprised, 1 << self._rank)

    def _begin_epoch(self, last: Round) -> None:
        apart = _APART.get(self) or _Regrouping(self._greeting(surprised=True), None, True)
        _APART[self], self.last_mismatch = apart, self._explain(last)
        self.epoch, self._open, self._posted = self.epoch + 1, {0: apart.greeting}, 1
        self._close_adopted()
        self._spread(apart)

    def _regroup(self, apart: _Regrouping) -> None:
        greeting = apart.greeting
        with contextlib.suppress(OutOfStepError):
            if apart.failure is not None and self.epoch < greeting.key[0]:
                self._begin_epoch(self.collect(apart.failure))  # all ranks failed alike
        self._close_adopted()
        said = self.collect(greeting).values
        for inbox in self._inboxes.values():
            inbox.forget_before(self.epoch)
        if not self._backlog.catch_up([report for _, report in said]):
            self._give_up(
                f"The job must restart: {self._story()}, and the collectives that they had launched by then "
                "cannot be brought back in line. Resume from the last checkpoint.",
                died=True,
            )
        most, update = max(updates for updates, _ in said)
        if behind := sum(ranks for ((count, _), _), ranks in said.items() if count < most):
            self.missed_update = self.name_ranks(behind), update
        self._journal, self._updates = [], (0, "")
        self._repeats.clear()

    def _spread(self, apart: _Regrouping) -> None:
        """Make sure that this channel's ranks and the neighbours' have been told."""
        action = apart.failure.label if apart.failure else f"stopped because {self._story()}"
        self.fail(action, surprised=apart.surprised)

    def _story(self) -> str:
        return self.last_mismatch.removeprefix(_OUT_OF_STEP).partition(". All ranks")[0]

    def _explain(self, last: Round) -> str:
        columns = enumerate(itertools.zip_longest(*last.journals))
        at = next((index for index, actions in columns if len(set(actions)) > 1), -1)
        did: dict[str, int] = {}
        for journal, ranks in sorted(last.journals.items(), key=lambda item: item[1] & -item[1]):
            action = journal[min(at, len(journal) - 1)]
            did[action] = did.get(action, 0) | ranks
        story = ", while ".join(f"{self.name_ranks(ranks)} {action}" for action, ranks in did.items())
        hint = f" On {self.name_ranks(last.threaded)} the call came from a thread other than the main one."
        return (
            f"{_OUT_OF_STEP}{story}. All ranks must make the same calls, and run the same "
            f"units in the same order, on the same number of batches.{hint if last.threaded else ''}"
        )


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def fail_used_channels(action: str) -> None:
    """`Channel.fail`, on each channel that the running call has posted a round on."""
    for channel in _USED:
        channel.fail(action)


def regroup_all() -> None:
    """Get back in step after any exception or mismatch. Raises for a mismatch that only others have seen."""
    _USED.clear()
    if not _APART:
        return
    for channel, apart in list(_APART.items()):
        channel._spread(apart)
    for channel, apart in _APART.items():
        with contextlib.suppress(RankLostError):  # whoever uses the channel next gets it again
            channel._regroup(apart)
    seen_here = any(apart.surprised for apart in _APART.values())
    seen = [channel for channel, apart in _APART.items() if apart.greeting.bits and not channel.lost]
    _APART.clear()
    if seen and not seen_here:
        raise OutOfStepError(seen[0].last_mismatch)
