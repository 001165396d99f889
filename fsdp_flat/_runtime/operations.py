"""How a call of this package other than a forward or a backward begins and ends."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._comm import fail_used_channels, own_rank
from .runtime import RUNTIME
from .turns import TURNS

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: What the running operations have given to `ensure`, and has not run yet.
_CLEANUPS: dict[Callable[[], None], None] = {}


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


def ensure(cleanup: Callable[[], None]) -> Callable[[], None]:
    """For a `finally` clause, which Ctrl-C can skip or cut short: the operation then runs `cleanup` itself.

    Call the result in its place. It does nothing once `cleanup` has run to its end.
    """

    def unless_done() -> None:
        if unless_done in _CLEANUPS:
            cleanup()
            del _CLEANUPS[unless_done]

    _CLEANUPS[unless_done] = None
    return unless_done


def _run(call: str, alone: bool, body: Callable[[], Any]) -> Any:
    with (running := threading.Lock()):
        endings: list[Callable[[], None]] = []
        outer = TURNS.take(call, running.locked, endings)
        if outer is None:
            RUNTIME.settle()
        elif alone:
            raise RuntimeError(
                f"On rank {own_rank()}, {call} cannot run during {outer.call}. If a signal handler "
                "made the call, let it set a flag, and make the call from the training loop."
            )
        earlier = len(_CLEANUPS)
        try:
            result = body()
            while endings:  # emptied, as the turn outlasts the call
                endings.pop()()
            return result
        except BaseException as error:
            # An `Exception` is for a bad argument, or comes on all ranks. Ctrl-C finds each somewhere else.
            if not isinstance(error, Exception):
                fail_used_channels(f"was interrupted in {call}")
            endings.clear()
            for cleanup in reversed(list(_CLEANUPS)[earlier:]):
                cleanup()
            raise
