"""How a channel's messages lie on a socket: a length, and a marshalled tuple that begins with an epoch."""

import collections
import marshal
import socket
import struct
from typing import Any

NOTICE = -1  # in place of an epoch: the sender has given up, and says why
_LENGTH = struct.Struct("<I")


def encode(message: tuple[Any, ...]) -> bytes:
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


class Inbox:
    """The messages that have come from one peer."""

    def __init__(self, peer: int, link: socket.socket) -> None:
        self.peer, self.link = peer, link
        self.messages: collections.deque[tuple[Any, ...]] = collections.deque()
        self.closed = False
        self.notice: tuple[str, bool] | None = None
        self._partial = b""

    def read(self) -> None:
        try:
            data = self.link.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.closed = not data
        data, at = self._partial + data, 0
        while at + _LENGTH.size <= len(data):
            end = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                break
            message = marshal.loads(data[at + _LENGTH.size : end])  # from a peer that knew our token
            if message[0] == NOTICE:
                self.notice = message[1:]
            else:
                self.messages.append(message)
            at = end
        self._partial = data[at:]

    def has(self, epoch: int) -> bool:
        while self.messages and self.messages[0][0] < epoch:
            self.messages.popleft()
        return bool(self.messages)
