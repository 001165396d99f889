"""`save_on_signal`: a signal to any rank becomes a save by all, between two steps."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.util import register_after_fork
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..._comm import any_rank
from ..._runtime.operations import operation
from .background import join_all
from .contents import checked_names, group_of
from .saving import check_keep, finish_pending, save_checkpoint
from .storage import storage_at


@contextlib.contextmanager
def save_on_signal(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    keep: int | None = None,
    signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1),
    process_group: dist.ProcessGroup | None = None,
) -> Iterator[Callable[..., bool]]:
    """Within the block, `signals` ask for a checkpoint. Enter it on the main thread of all ranks.

    It gives a function, `saved(extra=None)`, for all ranks to call at the end of each step. If any rank has
    had a signal, that call saves as `save_checkpoint` does, and returns True on all ranks:

        with save_on_signal("run", model, optimizer) as saved:
            for step in range(first, steps):
                ...
                if saved({"step": step + 1}):
                    break

    A signal that comes after the last step is passed on to the earlier handler when the block ends.

    Args:
        keep: As in `save_checkpoint`. By default it removes no checkpoint, and leaves that to the next save.
        process_group: The ranks that stop together. By default all do, so also all stages of a pipeline.
    """
    # Mistakes should show now, and not when there are seconds left to save.
    check_keep(keep := sys.maxsize if keep is None else keep)
    storage_at(folder)
    group = group_of(checked_names(model, optimizer))
    pid, received, just_saved = os.getpid(), [], False
    earlier: dict[int, Any] = {}

    def note(number: int, frame: Any) -> None:
        if os.getpid() == pid:
            received.append(number)
            if getattr(earlier.get(number), "__code__", None) is note.__code__:  # of a block around this one
                earlier[number](number, frame)
            # If it has ended a DataLoader's workers too, torch's handler would raise within the step.
            if callable(watch := signal.getsignal(signal.SIGCHLD)) and watch is not _ignore:
                earlier[signal.SIGCHLD] = watch
                signal.signal(signal.SIGCHLD, _ignore)
        else:  # a forked worker, whose parent may be trying to end it
            signal.signal(number, earlier[number])
            signal.raise_signal(number)

    @operation("saved() of save_on_signal")
    def is_asked() -> bool:
        asked = any_rank(process_group, "looked for a signal at the end of a step", bool(received))
        if asked:
            # The failure of a save in the background has been logged, and must not stop this last one.
            with contextlib.suppress(RuntimeError):
                finish_pending(group)
        return asked

    def saved(extra: Any = None) -> bool:
        nonlocal just_saved
        just_saved = False
        if is_asked():
            save_checkpoint(folder, model, optimizer, extra, keep=keep)
            received.clear()  # also those that came meanwhile, as the state is the same
            if signal.SIGCHLD in earlier:
                signal.signal(signal.SIGCHLD, earlier.pop(signal.SIGCHLD))
            just_saved = True
        return just_saved

    try:
        for number in dict.fromkeys(signals):
            earlier[number] = signal.signal(number, note) or signal.SIG_DFL  # None if it is not Python's
        for child in multiprocessing.active_children():
            _shelter(child)
        # It cannot be taken back, but `earlier` is empty after the block.
        register_after_fork(note, lambda _: _shelter(multiprocessing.current_process()) if earlier else None)
        yield saved
        join_all()  # while a signal cannot yet end the process
    finally:
        while earlier:
            signal.signal(*earlier.popitem())
    if received and not just_saved:
        signal.raise_signal(received[0])


def _ignore(number: int, frame: Any) -> None:
    """`SIG_IGN` for SIGCHLD would also discard the children's exit statuses."""


def _shelter(worker: Any) -> None:
    """torchrun signals a rank's whole Unix process group, so take a DataLoader's worker out of that."""
    if worker.daemon:
        with contextlib.suppress(OSError):  # it has ended, or was spawned and not forked
            os.setpgid(worker.pid, 0)
