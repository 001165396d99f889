"""Keeps weights that an optimizer's step or a load has changed only in part from passing for whole.

An update marks its handles before it writes, and removes the marks afterwards, so an exception at any line
leaves them on. A rank that has missed an update altogether is found when the ranks regroup.

Half a step is refused by `save_checkpoint`, and otherwise gets a warning: a plain model would train on from
it. Half a load is refused everywhere.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .._comm import own_rank
from .._comm.control.channel import Channel
from .._storage.flat_param import FlatParamHandle
from .turns import TURNS, Turn

_LOG = logging.getLogger("fsdp_flat")
_LOADED = "finished a load"


@dataclass(frozen=True)
class _Unfinished:
    story: str
    is_load: bool
    #: That of the call which makes the update, and may itself use the model meanwhile.
    turn: Turn | None = None


_MARKS: "weakref.WeakKeyDictionary[FlatParamHandle, _Unfinished]" = weakref.WeakKeyDictionary()
#: Whether the log has told of the last unfinished step.
_warned = False


def begin_step(handles: Sequence[FlatParamHandle], optimizer: str) -> None:
    if handles:
        story = f"on rank {own_rank()}, {optimizer} has not finished its `step` for {handles[0].label}"
        _MARKS.update(dict.fromkeys(handles, _Unfinished(story, is_load=False)))


def pause_step(handles: Sequence[FlatParamHandle]) -> None:
    """While a step that has begun runs its closure again."""
    for handle in handles:
        _MARKS.pop(handle, None)


def end(
    handles: Sequence[FlatParamHandle], channels: Iterable[Channel], action: str, subject: object
) -> None:
    """An update is whole on this rank. The ranks of `channels` must all make it."""
    global _warned
    for channel in channels:
        channel.note_update(subject, action)
    pause_step(handles)
    _warned = False


@contextlib.contextmanager
def loading(handles: Sequence[FlatParamHandle], call: str) -> Iterator[None]:
    """Around the part of a load that writes. If it raises, the model is refused until a load succeeds.

    All ranks must enter it. The load counts as whole when the outermost operation returns, as that may go on
    to load optimizers.
    """
    turn = TURNS.current
    mark = _Unfinished(f"on rank {own_rank()}, {call} was cut short", is_load=True, turn=turn)
    _MARKS.update(dict.fromkeys(handles, mark))
    yield
    if handles:
        ending = functools.partial(end, handles, _channels(handles), _LOADED, handles[0])
        if turn is None or turn.endings is None:
            ending()
        else:
            turn.endings.append(ending)


def check_whole(handles: Sequence[FlatParamHandle], call: str) -> None:
    """Refuse to save these handles while an update of them is under way, or after one was cut short."""
    check_usable(handles, call, warn=False)
    if found := _find(handles):
        raise RuntimeError(
            f"{call} cannot run during an optimizer's step, or after one that was cut short: {found.story}. "
            "Only some weights may be updated. Save after the next whole step, or resume from the last "
            "checkpoint. A signal handler should only set a flag."
        )


def check_usable(handles: Sequence[FlatParamHandle], call: str, warn: bool = True) -> None:
    """Refuse half a load, and warn of half a step."""
    global _warned
    found = _find(handles)
    if found is None or (found.turn is not None and found.turn.is_running()):
        return
    if found.is_load:
        raise RuntimeError(
            f"{call} cannot run on a model that is loaded only in part: {found.story}. Load it again, on all "
            "ranks."
        )
    if warn and not _warned:
        _warned = True
        _LOG.warning("fsdp_flat: %s goes on from half an optimizer's step: %s.", call, found.story)


def _find(handles: Sequence[FlatParamHandle]) -> _Unfinished | None:
    found = [_MARKS[handle] for handle in handles if handle in _MARKS] if _MARKS else []
    for channel in _channels(handles):
        if channel.missed_update:
            ranks, update = channel.missed_update
            missed = "a load" if update == _LOADED else f"an optimizer's `step` for {handles[0].label}"
            found.append(_Unfinished(f"{ranks} missed {missed} that others made", update == _LOADED))
    return max(found, key=lambda each: each.is_load, default=None)


def _channels(handles: Sequence[FlatParamHandle]) -> list[Channel]:
    topologies = {id(handle.topology): handle.topology for handle in handles}.values()
    return list(dict.fromkeys(group.channel for each in topologies for group in each.groups))
