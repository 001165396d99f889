"""Sockets that carry tensors' bytes between every two ranks of a group.

There is no thread. A send goes into the kernel's buffer at once, as far as it fits, and the rest
moves whenever the rank waits on its channel. On a busy CPU that beats waking a thread, as gloo does.
"""

import collections
import contextlib
import select
import socket
import sys
from collections.abc import Callable

from ..control import links
from ..control.group import Group

_CACHED_BYTES = 2**19


class Wire:
    """One direction to or from one peer. Both ends queue their transfers in the same order."""

    def __init__(self, group: Group, peer: int, link: socket.socket, sending: bool) -> None:
        self.peer = peer
        self.queued = self.finished = 0
        self.broken = False
        self._channel, self._link = group.channel, link
        self._move: Callable[[memoryview], int] = link.send if sending else link.recv_into
        self._event = select.POLLOUT if sending else select.POLLIN
        # Over a network, bytes left with the kernel travel while this rank computes. Within a host
        # they would only go cold, so there they are passed in portions that stay in the cache.
        self._portion = _CACHED_BYTES if sending and group.one_host else None
        if self._portion and sys.platform == "linux":
            # Loopback has no congestion, and BBR would pace it all the same. Anyone may choose Reno.
            with contextlib.suppress(OSError):  # a sandbox's kernel may have no such option
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._transfers: collections.deque[memoryview] = collections.deque()

    def add(self, data: memoryview) -> None:
        self._transfers.append(data)
        self.queued += 1
        self._channel.watch(self._link, self._event, self.advance)

    def advance(self) -> None:
        """Move as many bytes as can be moved without waiting."""
        transfers = self._transfers
        while transfers and not self.broken:
            try:
                count = self._move(transfers[0][: self._portion])
            except BlockingIOError:
                return
            except OSError:
                count = 0
            self.broken = not count
            if count < len(transfers[0]):
                transfers[0] = transfers[0][count:]
                if not self.broken:
                    return
            else:
                transfers.popleft()
                self.finished += 1
        self._channel.unwatch(self._link)


class Wires:
    """All ranks must construct it together. It lasts until they are found out of step."""

    def __init__(self, group: Group) -> None:
        self._channel = channel = group.channel
        self.epoch = channel.epoch

        def share(record: bytes) -> list[bytes]:
            said = channel.agree("connected to its peers", value=record).values
            return sorted(said, key=said.__getitem__)

        distances = list(range(1, group.size))
        _, *ends = links.connect(group.rank, group.size, share, group.timeout(), distances)
        self._out, self._in = (
            [Wire(group, peer, link, sending) for peer, link in sorted(each.items())]
            for each, sending in zip(ends, (True, False), strict=True)
        )
        channel.adopt([link for each in ends for link in each.values()])

    def swap(self, sent: list[memoryview], received: list[memoryview], action: str) -> Callable[[], None]:
        """Start to send to each peer and to receive from each. The call returned waits for it."""
        channel, wires = self._channel, self._out + self._in
        posted = channel.post(action)
        for wire, data in zip(wires, sent + received, strict=True):
            wire.add(data)
        for wire in self._out:
            wire.advance()
        number = wires[0].queued

        def missing() -> list[int]:
            late = [wire for wire in wires if wire.finished < number]
            if late and (channel.epoch != self.epoch or any(wire.broken for wire in late)):
                channel.explain_break([wire.peer for wire in late if wire.broken], self.epoch, action)
            return [wire.peer for wire in late]

        def finish() -> None:
            # The round first: bytes from a rank that did something else are never used.
            channel.collect(posted)
            channel.wait_for(missing, action)

        return finish
