"""Which host a rank is on, and at which address the other hosts reach it."""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40
# Read once, so that a rank with no file descriptor to spare can still tell the others so.
_BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip() if sys.platform == "linux" else ""


def host_identity() -> str:
    """Equal for ranks that share a loopback interface. Containers may share a name and no more."""
    return f"{_BOOT}/{os.stat('/proc/self/ns/net').st_ino}" if _BOOT else socket.gethostname()


def own_address() -> str:
    """That of an interface named for gloo or for NCCL, or else of the one on the way to the master."""
    gloo, nccl = os.environ.get("GLOO_SOCKET_IFNAME"), os.environ.get("NCCL_SOCKET_IFNAME")
    for pattern in filter(None, (gloo and f"={gloo.split(',')[0]}", nccl)):
        named = [address for name, address in _interfaces() if selects(pattern, name)]
        if named := list(filter(_leaves_host, named)):
            return named[0] if len(named) == 1 else _routed_address(named) or named[0]
    if not (routed := _routed_address()):
        raise OSError(
            "the ranks are on several hosts, but both MASTER_ADDR and this host's name lead to its loopback "
            "interface. Set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to an interface that all hosts can reach"
        )
    return routed


def selects(pattern: str, interface: str) -> bool:
    """NCCL's syntax: a list of prefixes, or after `=` of whole names. A `^` before it all inverts it."""
    listed = pattern.removeprefix("^")
    names = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry]
    found = interface in names if listed.startswith("=") else interface.startswith(tuple(names))
    return found != pattern.startswith("^")


def _leaves_host(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or (parsed.version == 6 and parsed.is_link_local))


def _routed_address(among: list[str] | None = None) -> str | None:
    """This host's end of the way to the master, or else to its own name."""
    for name in filter(None, (os.environ.get("MASTER_ADDR"), socket.gethostname())):
        with contextlib.suppress(OSError):
            for family, kind, _, _, target in socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM):
                with socket.socket(family, kind) as probe:
                    probe.connect(target)  # picks a route and sends nothing
                    address = probe.getsockname()[0]
                if _leaves_host(address) and (among is None or address in among):
                    return address
    return None


def _interfaces() -> list[tuple[str, str]]:
    """The interfaces' names and addresses: those with a carrier first, and among them IPv4 first."""
    import fcntl  # not on Windows

    running, found = set(), []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            with contextlib.suppress(OSError):  # it may have only IPv6
                if struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)[0] & _IFF_RUNNING:
                    running.add(name)
                found.append((name, socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])))
    with contextlib.suppress(FileNotFoundError):  # IPv6 is turned off
        for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            found.append((name, str(ipaddress.IPv6Address(int(digits, 16)))))
    return sorted(found, key=lambda each: each[0] not in running)
