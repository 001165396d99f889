"""How bytes travel between ranks, and the checks that travel with them. Knows no modules."""

import os
import weakref
from collections.abc import Callable

import torch

from .control.channel import fail_used_channels, regroup_all
from .control.group import Group, any_rank, backends_of, group_for, own_rank
from .pool import pool_for
from .transports.collective import CollectiveTransport, HookTransport
from .transports.local import LocalTransport
from .transports.p2p import P2PTransport
from .transports.segments import Segments, segments_for
from .transports.shm import ShmTransport
from .transports.transport import Gather, Pending, Shard, Transport

__all__ = [
    "TRANSPORTS",
    "CollectiveTransport",
    "Gather",
    "Group",
    "HookTransport",
    "Pending",
    "Shard",
    "Transport",
    "any_rank",
    "backends_of",
    "choose_transport",
    "fail_used_channels",
    "group_for",
    "own_rank",
    "regroup_all",
    "transport_for",
]

TRANSPORTS = ("auto", "shm", "p2p", "collective")
#: `p2p` sends a message to each peer, where a collective sends a few whatever the group's size.
_P2P_MOST_RANKS = 16


def transport_for(group: Group, name: str, device: torch.device, sizes: list[int]) -> Transport:
    """The group's transport of that name, for flat parameters of these bytes. All ranks must call it."""

    def obstacle() -> str | None:
        return found if isinstance(found := segments_for(group, sizes), str) else None

    if group.process_group is None and name == "collective":
        name = "auto"
    name = choose_transport(name, group.size, device.type, _plain_tcp(group, device), obstacle)
    if name == "shm":
        # Kept for good: its slots are state that the ranks must agree on.
        if ShmTransport not in group.cache:
            group.cache[ShmTransport] = ShmTransport(group, pool_for(device), group.cache[Segments])
        return group.cache[ShmTransport]
    # The others go with their last model, and take the pool's memory with them.
    live = group.cache.setdefault(Transport, weakref.WeakValueDictionary())
    kind = {"local": LocalTransport, "p2p": P2PTransport, "collective": CollectiveTransport}[name]
    return live.get((name, device)) or live.setdefault((name, device), kind(group, pool_for(device)))


def choose_transport(
    name: str, ranks: int, device_type: str, plain_tcp: bool, obstacle: Callable[[], str | None]
) -> str:
    """What a request for `name` comes to. `obstacle` says what keeps the ranks from sharing memory."""
    if name == "collective":
        return name
    if device_type != "cpu":
        return "local" if ranks == 1 else "collective"
    if name == "p2p" and ranks > 1:
        if not plain_tcp:
            raise ValueError(
                "transport='p2p' needs a process group whose CPU backend is gloo over plain TCP."
            )
        return name
    if (reason := obstacle()) is None:
        return "shm"
    if ranks == 1:
        return "local"
    if name == "shm":
        raise ValueError(f"transport='shm' cannot be used, because {reason}. Use 'auto'.")
    return "p2p" if plain_tcp and ranks <= _P2P_MOST_RANKS else "collective"


def _plain_tcp(group: Group, device: torch.device) -> bool:
    """`p2p` sends over TCP itself, which must not bypass the TLS or InfiniBand that gloo was given."""
    return group.runs_on_host(device) and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") in (
        "TCP",
        "TCP_LAZY",
        "UV",
    )
