"""Keeps weights that an optimizer's step or a load has changed only in part from passing for whole.

An update marks its handles before it writes, and removes the marks afterwards, so an exception at any line
leaves them on.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from .._storage.flat_param import FlatParamHandle

_UNFINISHED: "weakref.WeakKeyDictionary[FlatParamHandle, str]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def loading(handles: Sequence[FlatParamHandle], call: str) -> Iterator[None]:
    """Around the part of a load that writes. If it raises, the model is refused until a load succeeds."""
    _UNFINISHED.update(dict.fromkeys(handles, call))
    yield
    for handle in handles:
        _UNFINISHED.pop(handle, None)


def check_whole(handles: Sequence[FlatParamHandle], call: str) -> None:
    """Refuse to save these handles if an update of them is under way on this rank, or was cut short."""
    for handle in handles:
        if cut := _UNFINISHED.get(handle):
            raise RuntimeError(f"On rank {dist.get_rank()}, {call} cannot run after {cut} was cut short.")
