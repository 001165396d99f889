"""Makes an exception on one rank an exception on all, so that none is left waiting."""

import builtins
import contextlib
from collections.abc import Iterable, Iterator

import torch.distributed as dist

from .comm import Group
from .errors import RankError


@contextlib.contextmanager
def together(groups: Iterable[Group], action: str) -> Iterator[None]:
    """If the body raises on any rank, raise on all. It is a barrier, too."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        share_outcome(groups, action, error)
        raise
    share_outcome(groups, action, None)


def share_outcome(groups: Iterable[Group], action: str, error: Exception | None) -> None:
    """Raise the first failed rank's error on the ranks that have none. All ranks must call it."""
    problem = None if error is None else (dist.get_rank(), type(error).__name__, str(error))
    for group in groups:
        problem = min(filter(None, group.channel.agree(action, value=problem).values), default=None)
    if error is None and problem is not None:
        rank, kind, message = problem
        raise getattr(builtins, kind, RuntimeError)(f"On rank {rank}: {message}")
