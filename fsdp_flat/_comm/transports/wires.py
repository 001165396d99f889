"""Sockets that carry tensors' bytes between every two ranks of a group.

There is no thread. A send goes into the kernel's buffer at once, as far as it fits, and the rest
moves whenever the rank waits on its channel. On a busy CPU that beats waking a thread, as gloo does.
"""

import contextlib
import socket
import sys
from collections.abc import Callable

from ...errors import RankLostError
from ..control import links
from ..control.group import Group
from ..control.messages import Wire

_CACHED_BYTES = 2**19


def _wire(group: Group, peer: int, link: socket.socket, sending: bool) -> Wire:
    # Over a network, bytes left with the kernel travel while this rank computes. Within a host
    # they would only go cold, so there they are passed in portions that stay in the cache.
    portion = _CACHED_BYTES if sending and group.one_host else None
    if portion and sys.platform == "linux":
        # Loopback has no congestion, and BBR would pace it all the same. Anyone may choose Reno.
        with contextlib.suppress(OSError):  # a sandbox's kernel may have no such option
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return Wire(peer, link, sending, portion)


class Wires:
    """All ranks must construct it together. It lasts for an epoch of their channel."""

    def __init__(self, group: Group) -> None:
        self._channel = channel = group.channel
        self.epoch = channel.epoch

        def share(record: bytes) -> list[bytes]:
            said = channel.agree("connected to its peers", value=record).values
            return sorted(said, key=said.__getitem__)

        distances = list(range(1, group.size))
        try:
            _, *ends = links.connect(group.rank, group.size, share, group.timeout(), distances)
        except RankLostError:
            channel.agree("could not connect to its peers")  # raises instead if a peer was only interrupted
            raise
        self._wires = [
            _wire(group, peer, link, sending)
            for each, sending in zip(ends, (True, False), strict=True)
            for peer, link in sorted(each.items())
        ]
        channel.adopt([wire.link for wire in self._wires])

    def swap(self, sent: list[memoryview], received: list[memoryview], action: str) -> Callable[[], None]:
        """Start to send to each peer and to receive from each. The call returned waits for it."""
        channel = self._channel
        # The round comes last, as the peers take it for a promise that the bytes will follow.
        transfers = {wire: wire.add(data) for wire, data in zip(self._wires, sent + received, strict=True)}
        for wire in transfers:
            if wire.sending:
                channel.drive(wire)
            else:
                channel.drive_later(wire)
        posted = channel.post(action)

        def missing() -> list[int]:
            late = [wire for wire, transfer in transfers.items() if not transfer.done]
            if late and (channel.epoch != self.epoch or any(wire.broken for wire in late)):
                channel.explain_break([wire.peer for wire in late if wire.broken], self.epoch, action)
            return [wire.peer for wire in late]

        def finish() -> None:
            # The round first: bytes from a rank that did something else are never used.
            channel.collect(posted)
            channel.wait_for(missing, action)

        return finish
