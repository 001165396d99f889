"""Keeps the collectives of a process group paired up between its ranks, whatever exceptions they raise.

A backend pairs each rank's nth collective with the others' nth, and knows nothing else about them.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._base import _torch

#: How far a rank can catch up. A step launches up to three collectives for each flat parameter.
_REMEMBERED = 4096
#: The collectives that a rank can make up for, with zeros. Any other is a user's communication hook.
_STAND_INS: dict[str, Callable[..., Any]] = {
    _torch.all_gather.__name__: _torch.all_gather,
    _torch.reduce_scatter.__name__: functools.partial(_torch.reduce_scatter, op=dist.ReduceOp.AVG),
    dist.all_reduce.__name__: functools.partial(dist.all_reduce, op=dist.ReduceOp.AVG),
}
#: A collective's name, its dtype, and the number of elements in each of its tensors.
Signature = tuple[str, str, tuple[int, ...]]


class Launch:
    """One collective, which is launched once however often `start` is cut short and called again."""

    def __init__(self, call: Callable[[], Any], count_launches: Callable[[], int]) -> None:
        self.work: Any = None
        self._call, self._count_launches = call, count_launches
        self._count_before: int | None = None

    @property
    def reached_backend(self) -> bool:
        return self._count_before is not None and self._count_launches() != self._count_before

    def start(self) -> None:
        if self._count_before is None:
            self._count_before = self._count_launches()
            self.work = self._call()
        elif not self.reached_backend:
            with contextlib.suppress(Exception):  # the first attempt has raised the backend's error
                self._call()


class Launches:
    """The collectives that a host has launched on an accelerator, where it does not wait for other ranks.

    Ranks that fail in different units have launched unequally many. Those that are behind then launch the
    rest on zeros. That spoils only the forward or backward that failed.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._process_group, self._device = process_group, device
        self._count = 0
        self._latest: collections.deque[Signature] = collections.deque(maxlen=_REMEMBERED)
        self._in_doubt: tuple[Launch, Signature] | None = None

    def start(self, launch: Launch, name: str, tensors: Sequence[torch.Tensor]) -> None:
        signature = _signature(name, tensors[0].dtype if tensors else None, *map(len, tensors))
        self._settle_doubt()
        self._device = tensors[0].device if tensors else self._device
        self._in_doubt = launch, signature
        launch.start()
        self._add(signature)

    def report(self, in_mesh: bool) -> Hashable:
        self._settle_doubt()
        return self._count, tuple(self._latest), in_mesh

    def catch_up(self, reports: list[Any]) -> bool:
        most, longest, _ = max(reports)
        for count, latest, _ in reports:
            shared = longest[: max(0, len(longest) - (most - count))]
            if any(a != b for a, b in zip(reversed(latest), reversed(shared), strict=False)):
                return False  # unlike collectives have met, after which a backend promises nothing
        gap = most - min(reports)[0]
        if gap and not (
            gap <= len(longest)
            and all(name in _STAND_INS for name, _, _ in longest[-gap:])
            # There they wait for another group's, so making up for one group at a time could deadlock.
            and not any(in_mesh for _, _, in_mesh in reports)
        ):
            return False
        self._settle_doubt()
        while self._count < most:
            self._make_up_for(*longest[self._count - most])
        return True

    def _make_up_for(self, name: str, dtype: str, sizes: tuple[int, ...]) -> None:
        tensors = [torch.zeros(size, dtype=getattr(torch, dtype), device=self._device) for size in sizes]
        call = functools.partial(_STAND_INS[name], *tensors, group=self._process_group)
        count = functools.partial(_torch.launch_count, self._process_group, self._device)
        self.start(Launch(call, count), name, tensors)

    def _settle_doubt(self) -> None:
        """After an exception in a launch, only the backend knows whether it took place."""
        if self._in_doubt is not None and self._in_doubt[0].reached_backend:
            self._add(self._in_doubt[1])
        self._in_doubt = None

    def _add(self, signature: Signature) -> None:
        # No signal handler can run before `append` has returned.
        self._count, self._in_doubt = self._count + 1, None
        self._latest.append(signature)


@functools.lru_cache(_REMEMBERED)  # equal signatures are then one object, which a message holds once
def _signature(name: str, dtype: torch.dtype | None, *sizes: int) -> Signature:
    return name, str(dtype).removeprefix("torch."), sizes
