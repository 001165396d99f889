"""Bytes and messages on a socket, kept in order even if a signal handler raises at any moment.

Python runs a handler as soon as a call such as `send` returns, so `count = link.send(data)` may lose the
count. `counts.extend(map(link.send, [data]))` cannot: it sends and stores within one call into C.
"""

import collections
import marshal
import socket
import struct
from typing import Any

#: In place of an epoch and a round's number: the sender has given up, and says why.
NOTICE = (-1, -1)
_LENGTH = struct.Struct("<I")


def encode(key: tuple[int, int], content: tuple[Any, ...]) -> memoryview:
    body = marshal.dumps((key, content))
    return memoryview(_LENGTH.pack(len(body)) + body)


def _is_the_sockets(error: OSError) -> bool:
    """False for what a signal handler has raised, such as an alarm's `TimeoutError`."""
    return error.errno is not None


class Transfer:
    """Bytes to send, or room for bytes to receive."""

    __slots__ = ("counts", "data")

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.counts: list[int] = []  #: of the bytes moved so far

    @property
    def done(self) -> bool:
        return sum(self.counts) == len(self.data)


class Wire:
    """The transfers to or from one peer, which move whenever the socket is ready."""

    def __init__(self, peer: int, link: socket.socket, sending: bool, portion: int | None = None) -> None:
        self.peer, self.link, self.sending = peer, link, sending
        self.broken = False
        self._move = link.send if sending else link.recv_into
        self._portion = portion  # the most bytes to move at a time
        self._transfers: collections.deque[Transfer] = collections.deque()

    @property
    def busy(self) -> bool:
        return bool(self._transfers) and not self.broken

    def add(self, data: memoryview) -> Transfer:
        transfer = Transfer(data)
        self._transfers.append(transfer)
        return transfer

    def advance(self) -> None:
        """Move as many bytes as can be moved without waiting."""
        while self._transfers and not self.broken:
            transfer = self._transfers[0]
            counts = transfer.counts = [sum(transfer.counts)]
            if rest := transfer.data[counts[0] :]:
                try:
                    counts.extend(map(self._move, [rest[: self._portion]]))
                except BlockingIOError:
                    return
                except OSError as error:
                    if not _is_the_sockets(error):
                        raise
                    counts.append(0)
                if counts[1] < len(rest):
                    self.broken = not counts[1]
                    return
            self._transfers.popleft()


class Inbox:
    """The messages that have come from one peer, by key. One that comes twice does no harm."""

    def __init__(self, peer: int, link: socket.socket) -> None:
        self.peer, self.link = peer, link
        self.messages: dict[tuple[int, int], Any] = {}
        self.closed = False
        self._partial = b""
        self._unread: list[bytes] = []

    def receive(self) -> None:
        try:
            self._unread.extend(map(self.link.recv, [1 << 16]))
        except BlockingIOError:
            return
        except OSError as error:
            if not _is_the_sockets(error):
                raise
            self._unread.append(b"")
        self._decode()

    def has(self, key: tuple[int, int]) -> bool:
        if self._unread:
            self._decode()
        return key in self.messages

    def forget_before(self, epoch: int) -> None:
        self.messages = {key: each for key, each in self.messages.items() if key[0] >= epoch or key == NOTICE}

    def _decode(self) -> None:
        data, at = b"".join([self._partial, *self._unread]), 0
        while at + _LENGTH.size <= len(data):
            end = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                break
            key, content = marshal.loads(data[at + _LENGTH.size : end])  # from a peer that knew our token
            self.messages[key] = content
            at = end
        self.closed, self._partial, self._unread = not self._unread[-1], data[at:], []
