"""Which device a unit computes on, which ranks share its shards, and which hold replicas."""

import contextlib
import datetime
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..api import ShardingStrategy
from . import CollectiveTransport, Group, Transport, backends_of, group_for, transport_for
from .options import Options, resolve_device


@dataclass(frozen=True)
class Topology:
    device: torch.device
    #: The group that users see as `process_group`: the one that shards, or under NO_SHARD replicates.
    group: Group
    shards: Transport
    #: Over the ranks that hold the same shard, if there are others.
    replicas: CollectiveTransport | None
    #: The tensor-parallel groups, whose ranks see the same data.
    tp_groups: tuple[Group, ...] = ()

    @property
    def groups(self) -> list[Group]:
        """A value passed through these in turn reaches every rank that trains the unit."""
        return [self.shards.group, *([self.replicas.group] if self.replicas else []), *self.tp_groups]


def given_groups(options: Options) -> list[dist.ProcessGroup]:
    """The process groups that the user named, the one that shards first."""
    return _named_groups(options.process_group, options.device_mesh)


def _named_groups(process_group: Any, mesh: Any) -> list[Any]:
    if mesh is not None:
        return mesh.get_all_groups()[::-1] if isinstance(mesh, DeviceMesh) else []
    if isinstance(process_group, tuple):
        return list(process_group)
    return [dist.group.WORLD if process_group is None else process_group]


def waiting_groups(module: Any, arguments: dict[str, Any]) -> list[Group]:
    """Where the other ranks wait for one whose module or arguments were refused, as far as those tell."""
    named = _named_groups(arguments["process_group"], arguments["device_mesh"])
    if not all(isinstance(each, dist.ProcessGroup) for each in named):
        return []
    # NCCL needs this rank's own device, to connect a group that is new to us.
    devices = [param.device for param in module.parameters()] if isinstance(module, nn.Module) else []
    with contextlib.suppress(ValueError):
        devices.insert(0, resolve_device(arguments["device_id"]) or torch.device("cpu"))
    device = next((each for each in devices if each.type not in ("cpu", "meta")), None)
    return [group_for(each, device) for each in named]


def choose_device(options: Options, devices: Iterable[torch.device]) -> torch.device:
    """`device_id`, or else where the module is, or else where the process group is at home."""
    found = {device for device in devices if device.type not in ("cpu", "meta")}
    if len(found | {options.device_id} - {None}) > 1:
        asked = f", and device_id is {options.device_id}" if options.device_id else ""
        raise ValueError(
            f"A unit computes on one device, but its module is on {sorted(map(str, found))}{asked}."
        )
    backends = backends_of(given_groups(options)[0])
    device = options.device_id or next(iter(found), torch.device("cpu"))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if options.device_id is None and not found and accelerator is not None:
        native = backends.get(accelerator.type, "gloo") not in ("gloo", "fake")
        if native or options.cpu_offload.offload_params:
            device = torch.device(accelerator.type, torch.accelerator.current_device_index())
    if device.type not in backends:
        raise ValueError(
            f"The process_group has no backend for {device.type}, where the module would compute."
        )
    if device.type != "cpu" and options.transport in ("shm", "p2p"):
        raise ValueError(
            f"transport={options.transport!r} is for the CPU. On {device} use 'auto' or 'collective'."
        )
    return device


def build_topology(options: Options, device: torch.device, sizes: list[int]) -> Topology:
    """For flat parameters of these bytes. All ranks of the unit's groups must call it together."""
    groups = [group_for(each, device) for each in given_groups(options)]
    if options.hybrid and len(groups) == 1:
        groups = _split_by_host(groups[0], device)
    elif options.hybrid:
        _check_grid(*groups)
    group = groups[0]
    if options.sharding_strategy is ShardingStrategy.NO_SHARD:
        groups.insert(0, group_for(None, device))
    shards, replicas = transport_for(groups[0], options.transport, device, sizes), None
    if len(groups) > 1 and groups[1].size > 1:
        replicas = transport_for(groups[1], "collective", device, sizes)
        shards.channel.neighbours[replicas.channel] = replicas.channel.neighbours[shards.channel] = None
    assert replicas is None or isinstance(replicas, CollectiveTransport)
    return Topology(device, group, shards, replicas)


def _check_grid(shards: Group, replicas: Group) -> None:
    """Replicas average their shards element by element, so they must hold the same slice."""
    action = "checked the groups for hybrid sharding"
    places = replicas.channel.agree(action, value=(shards.rank, shards.size)).values
    if shards.channel.agree(action, bits=int(len(places) > 1)).bits:
        raise ValueError(
            "process_group must be a pair (shard, replicate) in which all members of a group that replicates "
            "have the same rank in equally large groups that shard. Build the pair with init_device_mesh."
        )


def _split_by_host(world: Group, device: torch.device) -> list[Group]:
    """Shard within each host, and replicate across hosts."""
    if "by host" not in world.cache:
        said = world.channel.agree("counted the ranks of each host", value=os.environ.get("LOCAL_WORLD_SIZE"))
        counts = {int(count) for count in said.values if count} or set(Counter(world.hosts).values())
        if len(counts) > 1 or world.size % min(counts):
            raise ValueError(
                f"Hybrid sharding needs the same number of ranks on every host, but {world.size} ranks lie "
                f"on hosts with {sorted(counts)}. Pass a device_mesh, or a pair of groups as process_group."
            )
        per_host, ranks = min(counts), list(range(world.size))
        if not any(said.values):  # no launcher has numbered the ranks host by host
            ranks.sort(key=lambda rank: world.hosts[rank % len(world.hosts)])
        within = [ranks[first : first + per_host] for first in range(0, world.size, per_host)]
        across = [ranks[first::per_host] for first in range(per_host)]
        timeout = datetime.timedelta(seconds=world.timeout()) if len(world.hosts) > 1 else None
        made = [dist.new_subgroups_by_enumeration(lists, timeout)[0] for lists in (within, across)]
        world.cache["by host"] = [group_for(each, device) for each in made]
    return list(world.cache["by host"])
