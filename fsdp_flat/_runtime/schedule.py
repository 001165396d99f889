"""When units are gathered, released and reduced. It decides from the order of calls, and does nothing.

The runtime follows it with real handles, and the planner with their sizes.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from .._comm.options import Options
from ..api import BackwardPrefetch


class Gatherable(Protocol):
    """A flat parameter, as far as the schedule is concerned."""

    #: How many units of its size may be gathered ahead of their turn.
    lookahead: int


Handle = TypeVar("Handle", bound=Gatherable)


def forward_lookahead(options: Options, handles: Sequence[Gatherable]) -> int:
    """How many of the units that follow a unit are gathered while its forward runs."""
    least = min((handle.lookahead for handle in handles), default=0)
    return least and least + options.forward_prefetch + (not options.limit_all_gathers)


def stays_for_backward(options: Options, outermost: bool) -> bool:
    """Whether a call's weights stay gathered when it ends. Backward needs the outermost call's first."""
    return outermost or not options.reshards_after_forward


class Step(enum.Enum):
    """What backward does about a call."""

    #: Gather its weights, and hold them.
    WAKE = enum.auto()
    #: Let go of its weights, and reduce the gradients of `reduces`.
    RETIRE = enum.auto()
    #: Begin to gather its weights.
    PREFETCH = enum.auto()


class ScheduledCall(Generic[Handle]):
    """One forward of one unit, which needs `handles` and trains some of them."""

    def __init__(self, options: Options, handles: list[Handle], trained: list[Handle]) -> None:
        self.options, self.handles, self.trained = options, handles, trained
        #: Its two places among the schedule's events.
        self.began = 0
        self.ended: int | None = None
        #: The handles that are reduced when backward has passed this call.
        self.reduces: list[Handle] = []
        #: False for a frozen unit that backward will not enter.
        self.needs_weights = bool(trained)


AnyCall = TypeVar("AnyCall", bound=ScheduledCall)


class Schedule(Generic[AnyCall]):
    """The calls of one forward, and the backward that follows from them."""

    def __init__(self) -> None:
        #: Each call twice: where it began and where it ended.
        self.events: list[AnyCall] = []
        self._trained: set[Gatherable] = set()

    def begin(self, call: AnyCall) -> AnyCall:
        call.began = len(self.events)
        self.events.append(call)
        # A handle's earliest call, which backward reaches last, reduces for all of its calls.
        call.reduces = [handle for handle in call.trained if handle not in self._trained]
        self._trained.update(call.reduces)
        return call

    def end(self, call: AnyCall) -> None:
        call.ended = len(self.events)
        self.events.append(call)

    def backward_steps(self, at: int) -> Iterator[tuple[Step, AnyCall]]:
        """What backward does when it passes an event, on its way from the last to the first."""
        events = self.events
        call = events[at]
        if at == call.began:
            yield Step.RETIRE, call
            moment = BackwardPrefetch.BACKWARD_POST
        elif call.needs_weights:
            yield Step.WAKE, call
            moment = BackwardPrefetch.BACKWARD_PRE
        else:
            return
        count = call.handles[0].lookahead if call.handles and call.options.backward_prefetch is moment else 0
        while count and at:
            at -= 1
            coming = events[at]
            if at == coming.ended and coming.needs_weights and coming.handles:
                count -= 1
                yield Step.PREFETCH, coming
