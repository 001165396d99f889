"""How a call of this package other than a forward or a backward begins and ends."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from .runtime import RUNTIME
from .turns import TURNS

_Function = TypeVar("_Function", bound=Callable[..., Any])


def operation(call: str, *, alone: bool = False) -> Callable[[_Function], _Function]:
    """Make a function take its turn, and first finish whatever an earlier exception has left.

    It is a decorator because Ctrl-C can skip a context manager's `__exit__` that is written in Python.

    Args:
        call: Its name in messages, such as `"state_dict()"`.
        alone: Refuse to run inside another call, as a hook or a signal handler would.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def in_turn(*args: Any, **kwargs: Any) -> Any:
            return _run(call, alone, functools.partial(function, *args, **kwargs))

        return cast(_Function, in_turn)

    return decorate


def _run(call: str, alone: bool, body: Callable[[], Any]) -> Any:
    with (running := threading.Lock()):
        outer = TURNS.take(call, running.locked)
        if outer is not None and alone:
            raise RuntimeError(
                f"On rank {dist.get_rank()}, {call} cannot run during {outer.call}. If a signal handler "
                "made the call, let it set a flag, and make the call from the training loop."
            )
        RUNTIME.settle()
        return body()
