"""A process group together with its side channel, and collectives that are checked on it."""

import datetime
import functools
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..._base import _torch
from . import links
from .channel import Channel

_RECORD_BYTES = 256
_POLL = datetime.timedelta(seconds=0.25)
#: How long a collective may still take once a peer has exited, perhaps after finishing its part.
_GRACE_SECONDS = 4.0


def backends_of(process_group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the group's backend for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))


class Group:
    """All ranks of the process group must construct it together. None stands for this rank alone."""

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.process_group = process_group
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        self.backends = {} if process_group is None else backends_of(process_group)
        #: Where tensors travel when it does not matter.
        self.device = torch.device("cpu") if self.backends.get("cpu") == "gloo" else device
        #: Whatever should be made once for the group, such as its shared memory.
        self.cache: dict[Any, Any] = {}
        self.hosts = [links.host_identity()]  #: of each rank, unless the group is fake
        outgoing: dict[int, Any] = {}
        incoming: dict[int, Any] = {}
        if self.size > 1 and "fake" not in self.backends.values():
            self.hosts, outgoing, incoming = links.connect(self.rank, self.size, self._share, self.timeout())
        self.channel = Channel(self.rank, outgoing, incoming, self.size, self.global_rank, self.timeout)

    @functools.cached_property
    def one_host(self) -> bool:
        return len(self.hosts) == self.size and len(set(self.hosts)) == 1

    def global_rank(self, rank: int) -> int:
        return (
            dist.get_rank() if self.process_group is None else dist.get_global_rank(self.process_group, rank)
        )

    def timeout(self) -> float:
        assert self.process_group is not None
        return _torch.group_timeout(self.process_group, self.device).total_seconds()

    def runs_on_host(self, device: torch.device) -> bool:
        """Whether the host itself carries out, and waits for, collectives on this device's tensors."""
        return self.backends.get(device.type) == "gloo"

    def run(
        self, action: str, collective: Callable[..., Any], *tensors: torch.Tensor, **options: Any
    ) -> None:
        """Check that all ranks are here, then run a collective of `torch.distributed`."""
        if self.size == 1:
            return
        self.channel.agree(action)
        on_host = self.runs_on_host(tensors[0].device)
        work = collective(*tensors, group=self.process_group, async_op=on_host, **options)
        if on_host:
            self.finish(work, action)

    def gather_small(self, action: str, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's few floating-point numbers, a row each, in an order that all ranks share."""
        if tensor.is_cpu and 1 < len(self.hosts) <= links.RADIX:  # they fit in the round itself
            said = self.channel.agree(action, value=(self.rank, *map(float.hex, tensor.tolist()))).values
            return tensor.new_tensor([list(map(float.fromhex, row[1:])) for row in sorted(said)])
        everyone = tensor.repeat(self.size)
        self.run(action, _torch.all_gather, everyone, tensor)
        return everyone.view(self.size, -1)

    def broadcast(self, action: str, tensor: torch.Tensor, device: torch.device) -> None:
        """Give `tensor`, of any dtype and strides, the first rank's values. They travel on `device`."""
        if tensor.numel():
            staged = tensor.detach().to(device).contiguous()
            self.run(action, dist.broadcast, staged.view(-1).view(torch.uint8), group_src=0)
            if self.rank and staged.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(staged)

    def finish(self, work: Any, action: str) -> None:
        """Wait for a gloo collective. Gloo notices the death of a neighbour only, so keep watch."""
        lost_at = None
        while True:
            began = time.monotonic()
            try:
                work.wait(_POLL)
                return
            except RuntimeError as error:
                # Early, so not the poll's timeout. `is_completed` would say so too, but it keeps the GIL
                # while it takes the work's lock, and under the profiler gloo's thread does the reverse.
                if time.monotonic() - began < _POLL.total_seconds() / 2:
                    self.blame(error, action)
            if report := self.channel.find_loss(action, 0):
                lost_at = lost_at or time.monotonic()
                if time.monotonic() - lost_at > _GRACE_SECONDS:
                    report()

    def blame(self, error: RuntimeError, action: str) -> NoReturn:
        """Turn an error of the backend into one that names the dead rank, if there is one."""
        if report := self.channel.find_loss(action, 1.0):
            report()
        raise error

    def _share(self, record: bytes) -> list[bytes]:
        mine = torch.frombuffer(bytearray(record.ljust(_RECORD_BYTES)), dtype=torch.uint8).to(self.device)
        everyone = mine.new_empty(self.size * _RECORD_BYTES)
        _torch.all_gather(everyone, mine, group=self.process_group)
        return [bytes(row).rstrip() for row in everyone.view(self.size, -1).tolist()]


# Held strongly: if a group went with its last model, ranks would set up again at different times.
_GROUPS: dict[dist.ProcessGroup | None, Group] = {}


def group_for(process_group: dist.ProcessGroup | None, device: torch.device | None = None) -> Group:
    """The one `Group` of a process group. All of its ranks must make the first call together."""
    if process_group not in _GROUPS:
        device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        for old in [each for each in _GROUPS if each is not None and not _torch.group_exists(each)]:
            _GROUPS.pop(old).channel.close("The process group of this model has been destroyed.")
        _GROUPS[process_group] = Group(process_group, device)
    return _GROUPS[process_group]


def any_rank(process_group: dist.ProcessGroup | None, action: str, flag: bool) -> bool:
    """Whether `flag` is true on any rank of the group (None: the default). All ranks must call it."""
    return bool(group_for(process_group or dist.group.WORLD).channel.agree(action, bits=int(flag)).bits)
