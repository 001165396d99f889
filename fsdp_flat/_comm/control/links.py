"""The sockets under a channel: who talks to whom, and how they find each other."""

import contextlib
import json
import os
import secrets
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import RankLostError

#: Up to this many ranks all talk to each other. Larger groups pass messages on, in stages.
RADIX = 16
#: Gives every rank's record to every rank, over the process group.
Share = Callable[[bytes], list[bytes]]

_HELLO = struct.Struct("!32sI")  # the listener's token, and the caller's rank
_SIOCGIFADDR = 0x8915


def stages(size: int) -> list[list[int]]:
    """For each stage, the distances at which a rank sends. After the last, all have heard of all."""
    found, stride = [], 1
    while stride < size:
        found.append(list(range(stride, min(size, stride * RADIX), stride)))
        stride *= RADIX
    return found


def host_identity() -> str:
    """Equal for ranks that share a loopback interface. Containers may share a name and no more."""
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def connect(
    rank: int, size: int, share: Share, timeout: float, distances: list[int] | None = None
) -> tuple[list[str], dict[int, socket.socket], dict[int, socket.socket]]:
    """Open a one-way link for each distance, by default the stages'. Returns (hosts, outgoing, incoming)."""
    distances = distances or [distance for stage in stages(size) for distance in stage]
    token = secrets.token_hex(16)
    with contextlib.ExitStack() as listeners:

        def listen(family: int, address: str) -> tuple[socket.socket, list[Any]]:
            server = socket.create_server((address, 0), family=family, backlog=2 * len(distances))
            record = [host_identity(), address, listeners.enter_context(server).getsockname()[1], token]
            return server, [json.loads(each) for each in share(json.dumps(record).encode())]

        listener, records = listen(socket.AF_INET, "127.0.0.1")
        hosts = [host for host, *_ in records]
        if len(set(hosts)) > 1:
            listener, records = listen(*_own_address())
        peers = [(rank + distance) % size for distance in distances]
        outgoing = {peer: _call(rank, peer, timeout, *records[peer][1:]) for peer in peers}
        callers = {(rank - distance) % size for distance in distances}
        return hosts, outgoing, _accept(listener, token.encode(), callers, timeout)


def _own_address() -> tuple[int, str]:
    """Where other hosts reach this one: the interface named for gloo, else the way to the master."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        import fcntl  # not on Windows

        with socket.socket() as probe, contextlib.suppress(OSError):  # it may have only IPv6
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            return socket.AF_INET, socket.inet_ntoa(reply[20:24])
    for name in (os.environ.get("MASTER_ADDR"), socket.gethostname()):
        with contextlib.suppress(OSError):
            for family, kind, _, _, target in socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM):
                with socket.socket(family, kind) as probe:
                    probe.connect(target)  # picks a route and sends nothing
                    address = probe.getsockname()[0]
                if not address.startswith("127.") and address != "::1":
                    return family, address
    raise RuntimeError(
        "The ranks are on several hosts, but both MASTER_ADDR and this host's name lead to its "
        "loopback interface. Set GLOO_SOCKET_IFNAME to the interface that the other hosts can reach."
    )


def _call(rank: int, peer: int, timeout: float, address: str, port: int, token: str) -> socket.socket:
    try:
        # As bytes, or Python first imports its codec for host names, which takes milliseconds.
        link = socket.create_connection((address.encode(), port), timeout)  # type: ignore[arg-type]
        link.sendall(_HELLO.pack(token.encode(), rank))
    except OSError as error:
        raise RankLostError(
            f"Rank {rank} of the process group cannot reach rank {peer} at {address}: {error}. If that "
            "rank is alive, set GLOO_SOCKET_IFNAME to an interface that all hosts can reach."
        ) from error
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setblocking(False)
    return link


def _accept(
    listener: socket.socket, token: bytes, callers: set[int], timeout: float
) -> dict[int, socket.socket]:
    """Take the callers that know the token. A stranger is dropped, and holds nobody up."""
    links: dict[int, socket.socket] = {}
    deadline = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(links) < len(callers):
            if time.monotonic() > deadline:
                missing = sorted(callers - links.keys())
                raise RankLostError(f"Timed out waiting for ranks {missing} of the process group to connect.")
            for key, _ in selector.select(1.0):
                link: Any = key.fileobj
                if link is listener:
                    selector.register(listener.accept()[0], selectors.EVENT_READ)
                    continue
                selector.unregister(link)
                link.setblocking(False)
                with contextlib.suppress(OSError, struct.error):
                    said, peer = _HELLO.unpack(link.recv(_HELLO.size))
                    if secrets.compare_digest(said, token) and peer in callers:
                        links[peer] = _watched(link)
                        continue
                link.close()
    return links


def _watched(link: socket.socket) -> socket.socket:
    """Notice within 8 seconds a host that vanishes. The kernel of a slow rank still answers."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        for option, value in (socket.TCP_KEEPIDLE, 2), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 6):
            link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
