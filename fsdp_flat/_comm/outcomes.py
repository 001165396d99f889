"""Makes an exception on one rank an exception on all, so that none is left waiting."""

import builtins
import contextlib
from collections.abc import Iterator

from ..errors import RankError
from .control.group import Group, own_rank


@contextlib.contextmanager
def together(groups: list[Group], action: str) -> Iterator[None]:
    """If the body raises on any rank, raise on all. It is a barrier, too."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        share_outcome(groups, action, error)
        raise
    share_outcome(groups, action, None)


def share_outcome(groups: list[Group], action: str, error: Exception | None) -> None:
    """Raise the first failed rank's error on the ranks that have none. All ranks must call it."""
    problem = None if error is None or not groups else (own_rank(), type(error).__name__, str(error))
    for group in groups:
        problem = min(filter(None, group.channel.agree(action, value=problem).values), default=None)
    if error is None and problem is not None:
        rank, kind, message = problem
        try:
            relayed = getattr(builtins, kind)(f"On rank {rank}: {message}")
        except (AttributeError, TypeError):  # not built in, or it takes more, as UnicodeDecodeError does
            relayed = RuntimeError(f"On rank {rank}: {message}")
        raise relayed
