"""The thread of a save that does not wait, and what becomes of it when the process ends."""

import atexit
import concurrent.futures.thread  # noqa: F401  (see the end of this file)
import logging
import os
import sys
import threading
from collections.abc import Callable

_LOG = logging.getLogger("fsdp_flat")
#: Those whose outcome nobody has asked for.
_TASKS: set["Task"] = set()


class Task:
    """Runs `work` on a thread. The process does not end before it does, nor with status 0 if it fails."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=[work], name="fsdp_flat save").start()
        _TASKS.add(self)

    def join(self) -> None:
        self._ended.wait()

    def result(self) -> None:
        """Wait, and raise what `work` raised."""
        self.join()
        _TASKS.discard(self)
        if self._error is not None:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
            _LOG.error("A save in the background has failed. %s", error)  # the next save may be hours away
        finally:
            self._ended.set()


def join_all() -> None:
    """Wait for this rank's threads. It needs no other rank."""
    for task in list(_TASKS):
        task.join()


def _exit_if_any_failed() -> None:
    if errors := [task._error for task in _TASKS if task._error is not None]:
        _LOG.error("The last checkpoint was not saved.", exc_info=errors[0])
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the status


# fsspec's clients use thread pools, which refuse work once their own hook of this kind has run. Hooks run
# last to first, and all of them before Python joins threads or turns to `atexit`.
threading._register_atexit(join_all)  # type: ignore[attr-defined]
atexit.register(_exit_if_any_failed)
os.register_at_fork(after_in_child=_TASKS.clear)
