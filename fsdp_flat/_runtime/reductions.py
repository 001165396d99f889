"""The gradients of one backward, from when they arrive until each parameter has its `.grad`."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from .._comm import Transport
from .._storage.flat_param import FlatParamHandle
from .updates import begin_step


class Reductions:
    """Each handle gets `add`, then `start` or `hold_back`. At the end come `wait` and `publish`."""

    def __init__(self) -> None:
        self._touched: dict[FlatParamHandle, None] = {}
        self._reduced: dict[FlatParamHandle, None] = {}  # in an order that all ranks share
        self._under_way: list[Iterator[None]] = []

    def add(self, handle: FlatParamHandle, grads: Sequence[torch.Tensor | None]) -> None:
        self.touch(handle)
        handle.gradient.add(grads)

    def hold_back(self, handle: FlatParamHandle) -> None:
        self.touch(handle)
        for transport in filter(None, (handle.transport, handle.gradient.replicas)):
            transport.channel.note(f"held back the gradients of {handle.label} under no_sync")
        handle.gradient.keep()

    def is_overdue(self, handle: FlatParamHandle) -> bool:
        """Whether an earlier backward has held back gradients that this one must still average."""
        return handle.gradient.unreduced is not None and handle.gradient.sync and handle not in self._reduced

    def start(self, handle: FlatParamHandle) -> None:
        """Begin to average what has been added for the handle."""
        gradient = handle.gradient
        self.touch(handle)
        self._reduced[handle] = None
        if (
            gradient.replicas
            and (dtype := handle.compute_dtype(gradient.full_precision)) != handle.wrapped_dtype
        ):
            gradient.replicas.channel.note(f"ran {handle.label} in {dtype}")  # forward told only the shards
        if not gradient.shards.has_room():
            self._advance()  # the units before have had this one's backward to arrive in
        steps = gradient.reduce(handle.label)
        if gradient.after_reduce is not None:
            steps = gradient.after_reduce(steps)
        next(steps)
        self._under_way.append(steps)

    def wait(self) -> None:
        while self._under_way:
            self._advance()

    def publish(self, transports: Iterable[Transport], action: str) -> list[Callable[[], object]]:
        """Close the transports, and set each `.grad`. Returns the calls of hooks that waited for it."""
        self._close(transports, action)
        calls = []
        for handle in self._reduced | self._touched:
            gradient = handle.gradient
            if handle in self._reduced:
                gradient.publish()
            else:
                gradient.reveal()
            calls += gradient.hooks.take_due()
            gradient.hooks.release()
        return calls

    def abandon(self) -> None:
        """After `Transport.abandon`: drop the reductions under way."""
        self._under_way = []
        for handle in self._touched:
            handle.gradient.abandon()
        for handle in self._reduced:
            handle.gradient.free()  # a collective of gloo may still write there
        begin_step([handle for handle in self._reduced if handle.gradient.after_reduce], "step_in_backward")

    def wait_for_device(self) -> None:
        for handle in self._reduced:
            handle.gradient.wait()

    def touch(self, handle: FlatParamHandle) -> None:
        if handle not in self._touched:
            self._touched[handle] = None
            handle.gradient.hooks.hold()

    def _advance(self) -> None:
        for steps in list(self._under_way):
            if next(steps, True):
                self._under_way.remove(steps)

    def _close(self, transports: Iterable[Transport], action: str) -> None:
        """Close each transport, learning on the way which parameters any rank used, or keeps a view of."""
        members: dict[Transport, list[FlatParamHandle]] = {transport: [] for transport in transports}
        replicas: dict[Transport, list[FlatParamHandle]] = collections.defaultdict(list)
        for handle in self._reduced:
            members[handle.gradient.shards].append(handle)
            if handle.gradient.replicas is not None:
                replicas[handle.gradient.replicas].append(handle)
        shards = [
            (transport, handles)
            for transport, handles in members.items()
            if handles or transport not in replicas
        ]
        for transport, handles in *shards, *replicas.items():
            bits = 0
            for handle in reversed(handles):
                bits = (bits << len(handle.params) | handle.gradient.used) << 1 | handle.is_viewed()
            bits = transport.close(action, bits)
            for handle in handles:
                if transport is handle.gradient.shards:
                    handle.has_kept_view = bool(bits & 1)
                handle.gradient.used = bits >> 1 & (1 << len(handle.params)) - 1
                bits >>= 1 + len(handle.params)
