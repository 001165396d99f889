"""The record of a forward: which units it called, and how autograd reports back on each call.

Backward replays a tape in reverse. Autograd runs its nodes from the newest to the oldest, so any
sign of a call (a saved tensor is unpacked, gradients arrive) tells how far the replay has to go.
Each rank then gathers and reduces in the same order, whichever parameters it used, and nothing has
to find a unit's outputs.
"""

import itertools
import weakref
from typing import NamedTuple

import torch

from .._base import _torch
from .._storage.flat_param import FlatParamHandle
from .schedule import Schedule, ScheduledCall
from .unit import Unit

_SERIALS = itertools.count()


class Use(NamedTuple):
    """A handle, as one call found it."""

    handle: FlatParamHandle
    dtype: torch.dtype
    trainable: tuple[bool, ...]
    versions: list[int]


class Call(ScheduledCall[FlatParamHandle]):
    """One forward of one unit, with gradients enabled.

    It does not hold the unit: the graph holds the call, and the unit's module may hold the graph.
    """

    def __init__(self, unit: Unit, uses: list[Use], lowered: bool) -> None:
        trained = [use.handle for use in uses if True in use.trainable]
        super().__init__(unit.options, [use.handle for use in uses], trained)
        self.uses, self.label = uses, unit.label
        #: The unit's buffers, if it ran with them in low precision.
        self.buffers = weakref.ref(unit.buffers) if lowered else None
        #: Autograd's nodes from this number on were made after the call began.
        self.first_node = _torch.next_node_number()
        #: Whether someone else's hooks, such as a checkpoint's, took what it saved.
        self.saved_elsewhere = False
        #: Whether backward holds its weights now, and whether any has changed since the forward.
        self.awake = self.weights_changed = False


class Tape(Schedule[Call]):
    def __init__(self, opened: set[FlatParamHandle], family: list[FlatParamHandle]) -> None:
        super().__init__()
        self.serial = next(_SERIALS)
        #: The handles whose shards were made ready for this forward.
        self.opened = opened
        #: The handles of the outermost unit and all in it, called or not.
        self.family = family
