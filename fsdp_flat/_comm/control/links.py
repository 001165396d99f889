"""The sockets under a channel: who talks to whom, and how they find each other."""

import contextlib
import errno
import json
import math
import secrets
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import RankLostError
from .addresses import host_identity, own_address

#: Up to this many ranks all talk to each other. Larger groups pass messages on, in stages.
RADIX = 16
#: Gives every rank's record to every rank, over the process group.
Share = Callable[[bytes], list[bytes]]

_HELLO = struct.Struct("!32sI")  # the listener's token, and the caller's rank
#: How long a caller may be late before we ask whether it lives, and how long its call may trail its exit.
_LATE_SECONDS = 1.0
_KEEPALIVE_SECONDS, _MOST_KEEPALIVES = 15, 127
_PROBLEM_CHARS = 200  # must fit a record


class _Listener(NamedTuple):
    """What a rank tells the others before they connect."""

    host: str
    address: str
    port: int
    token: str


def stages(size: int) -> list[list[int]]:
    """For each stage, the distances at which a rank sends. After the last, all have heard of all."""
    found, stride = [], 1
    while stride < size:
        found.append(list(range(stride, min(size, stride * RADIX), stride)))
        stride *= RADIX
    return found


def connect(
    rank: int, size: int, share: Share, timeout: float, distances: list[int] | None = None
) -> tuple[list[str], dict[int, socket.socket], dict[int, socket.socket]]:
    """Open a one-way link for each distance, by default the stages'. Returns (hosts, outgoing, incoming).

    A rank that fails closes all its sockets, which is how the others find out.
    """
    distances = distances or [distance for stage in stages(size) for distance in stage]
    with contextlib.ExitStack() as servers, contextlib.ExitStack() as links:
        server, listeners = _listen(rank, share, lambda: "127.0.0.1", servers)
        hosts = [listener.host for listener in listeners]
        if len(set(hosts)) > 1:
            server, listeners = _listen(rank, share, own_address, servers)
        peers = [(rank + distance) % size for distance in distances]
        callers = {peer: listeners[peer] for peer in ((rank - distance) % size for distance in distances)}
        try:
            outgoing = {
                peer: links.enter_context(_call(rank, peer, listeners[peer], timeout)) for peer in peers
            }
            incoming = _accept(rank, server, listeners[rank].token.encode(), callers, timeout, links)
        except OSError as error:
            raise OSError(error.errno, _cannot_connect(rank, _problem(error))) from error
        links.pop_all()
        return hosts, outgoing, incoming


def _listen(
    rank: int, share: Share, find_address: Callable[[], str], servers: contextlib.ExitStack
) -> tuple[socket.socket, list[_Listener]]:
    """This rank's server, and where all ranks listen. If any cannot, all raise."""
    record: _Listener | str
    try:
        address = find_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        port = servers.enter_context(server).getsockname()[1]
        record = _Listener(host_identity(), address, port, secrets.token_hex(16))
    except OSError as error:
        record = _problem(error).encode("ascii", "replace").decode()[:_PROBLEM_CHARS]
    records = [json.loads(each) for each in share(json.dumps(record).encode())]
    for peer, each in enumerate(records):
        if isinstance(each, str):
            raise (OSError if peer == rank else RankLostError)(_cannot_connect(peer, each))
    return server, [_Listener(*each) for each in records]


def _problem(error: OSError) -> str:
    return f"{error.strerror}. Raise `ulimit -n`" if error.errno == errno.EMFILE else str(error)


def _cannot_connect(rank: int, problem: str) -> str:
    return f"Rank {rank} of the process group cannot connect to the others: {problem}."


def _dial(listener: _Listener, timeout: float) -> socket.socket:
    # As bytes, or Python first imports its codec for host names, which takes milliseconds.
    return socket.create_connection((listener.address.encode(), listener.port), timeout)  # type: ignore[arg-type]


def _call(rank: int, peer: int, listener: _Listener, timeout: float) -> socket.socket:
    try:
        link = _dial(listener, timeout)
        link.sendall(_HELLO.pack(listener.token.encode(), rank))
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise
        raise RankLostError(
            f"Rank {rank} of the process group cannot reach rank {peer} at {listener.address}: {error}. If "
            "that rank is alive, set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to an interface that all hosts "
            "can reach."
        ) from error
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setblocking(False)
    return link


def _accept(
    rank: int,
    server: socket.socket,
    token: bytes,
    callers: dict[int, _Listener],
    timeout: float,
    links: contextlib.ExitStack,
) -> dict[int, socket.socket]:
    """Take the callers that know the token. A stranger is dropped, and holds nobody up.

    For a caller that is late, we hold a silent connection to its server. A rank closes that server only
    after it has made all its calls, so if it is closed and no call comes, the rank has died or given up.
    """
    accepted: dict[int, socket.socket] = {}
    closed: set[int] = set()
    deadline, watching = time.monotonic() + timeout, False
    with selectors.PollSelector() as selector, contextlib.ExitStack() as others:
        selector.register(server, selectors.EVENT_READ)
        while missing := sorted(callers.keys() - accepted.keys()):
            if time.monotonic() > deadline:
                raise RankLostError(f"Timed out waiting for ranks {missing} of the process group to connect.")
            ready = selector.select(_LATE_SECONDS)
            if not ready and (lost := closed.intersection(missing)):
                raise RankLostError(
                    f"Lost rank {min(lost)} of the process group: it died or gave up while rank {rank} "
                    "waited for it to connect. Its own log has the cause."
                )
            if not ready and not watching:
                watching = True
                for peer in missing:
                    try:
                        watch = others.enter_context(_dial(callers[peer], timeout))
                        selector.register(watch, selectors.EVENT_READ, peer)
                    except ConnectionError:
                        closed.add(peer)
            for key, _ in ready:
                link: Any = key.fileobj
                if link is server:
                    selector.register(others.enter_context(server.accept()[0]), selectors.EVENT_READ)
                    continue
                selector.unregister(link)
                if key.data is not None:
                    closed.add(key.data)
                elif (caller := _read_hello(link, token)) in callers:
                    link = links.enter_context(socket.socket(fileno=link.detach()))  # so that it stays open
                    accepted[caller] = _kept_alive(link, timeout)
                    continue
                link.close()
    return accepted


def _read_hello(link: socket.socket, token: bytes) -> int:
    """The caller's rank, or -1 for a stranger."""
    with contextlib.suppress(OSError, struct.error):
        said, peer = _HELLO.unpack(link.recv(_HELLO.size, socket.MSG_DONTWAIT))
        if secrets.compare_digest(said, token):
            return peer
    return -1


def _kept_alive(link: socket.socket, timeout: float) -> socket.socket:
    """Have a firewall remember an idle link, and a host that has restarted close it.

    Unanswered probes end the link only after the group's timeout, as a cable may be out for a while.
    """
    link.setblocking(False)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        interval = min(max(_KEEPALIVE_SECONDS, math.ceil(timeout / _MOST_KEEPALIVES)), 2**15 - 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_KEEPALIVES)
    return link
