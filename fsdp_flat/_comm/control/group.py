"""A process group together with its side channel, and collectives that are checked on it."""

import datetime
import functools
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..._base import _torch
from . import links, peers
from .channel import Channel
from .launches import Launch, Launches

_RECORD_BYTES = 256
_POLL = datetime.timedelta(seconds=0.25)
#: How long a collective may still take once a peer has exited, perhaps after finishing its part.
_GRACE_SECONDS = 4.0


def backends_of(process_group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the group's backend for each type of device."""
    if not _torch.group_exists(process_group):  # made by hand
        return _torch.backend_names(process_group)
    return dict(pair.split(":") for pair in dist.get_backend_config(process_group).split(","))


class Group:
    """All ranks of the process group must construct it together. None stands for this rank alone."""

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.process_group = process_group
        #: False for a group that was made by hand, whose ranks have no global numbers.
        self.registered = process_group is not None and _torch.group_exists(process_group)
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
        self._linked = bool(outgoing)
        self.launches = Launches(process_group, device)
        self.channel = Channel(
            self.rank, outgoing, incoming, self.size, self.global_rank, self.timeout, self.launches
        )

    @functools.cached_property
    def one_host(self) -> bool:
        return len(self.hosts) == self.size and len(set(self.hosts)) == 1

    def global_rank(self, rank: int) -> int:
        if self.process_group is None:
            return own_rank()
        return dist.get_global_rank(self.process_group, rank) if self.registered else rank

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
        device = tensors[0].device
        on_host = self.runs_on_host(device)
        call = functools.partial(collective, *tensors, group=self.process_group, async_op=on_host, **options)
        work = self.launch_together(action, call, device)
        if on_host:
            self.finish(work, action)

    def launch_together(self, action: str, call: Callable[[], Any], device: torch.device) -> Any:
        """Launch a collective once all ranks have agreed to, and return its work.

        A rank that is interrupted after its agreement launches it in its next call.
        """
        launch = self._launch(call, device)
        self.channel.collect(self.channel.post(action, then=launch.start))
        return launch.work

    def launch_ahead(
        self, action: str, call: Callable[[], Any], device: torch.device, name: str, *tensors: torch.Tensor
    ) -> None:
        """Launch a collective on flat tensors now, and leave the check to the next round."""
        self.channel.check_ready()
        self.channel.note(action)
        self.launches.start(self._launch(call, device), name, tensors)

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
        lost_at, started, logged = None, time.monotonic(), False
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
            if (waited := time.monotonic() - started) > peers.PATIENCE_SECONDS and not logged:
                logged = True  # gloo does not say which ranks are late
                others = set(range(self.size)) - {self.rank}
                self.channel.log_wait(others, action, waited, " in a collective of gloo")
            if report := self.channel.find_loss(action, 0):
                lost_at = lost_at or time.monotonic()
                if time.monotonic() - lost_at > _GRACE_SECONDS:
                    report()

    def blame(self, error: RuntimeError, action: str) -> NoReturn:
        """Turn an error of the backend into one that names the dead rank, if there is one."""
        if report := self.channel.find_loss(action, 1.0):
            report()
        raise error

    def _launch(self, call: Callable[[], Any], device: torch.device) -> Launch:
        if not self._linked:  # no other rank waits for it, and a fake backend keeps no count
            return Launch(call, int)
        return Launch(call, functools.partial(_torch.launch_count, self.process_group, device))

    def _share(self, record: bytes) -> list[bytes]:
        mine = torch.frombuffer(bytearray(record.ljust(_RECORD_BYTES)), dtype=torch.uint8).to(self.device)
        everyone = mine.new_empty(self.size * _RECORD_BYTES)
        _torch.all_gather(everyone, mine, group=self.process_group)
        return [bytes(row).rstrip() for row in everyone.view(self.size, -1).tolist()]


# Held strongly: if a group went with its last model, ranks would set up again at different times.
_GROUPS: dict[dist.ProcessGroup | None, Group] = {}
# A forked child must not free these: gloo would wait for threads that the child does not have.
_PARENTS_GROUPS: list[Group] = []


def _leave_to_parent() -> None:
    _PARENTS_GROUPS.extend(_GROUPS.values())
    _GROUPS.pop(None, None)  # its channel is closed, and its shared memory is the parent's


os.register_at_fork(after_in_child=_leave_to_parent)


def own_rank() -> int:
    """This process's rank, also in a program that has no default process group."""
    if dist.is_initialized():
        return dist.get_rank()
    return next((group.rank for key, group in reversed(_GROUPS.items()) if key is not None), 0)


def group_for(process_group: dist.ProcessGroup | None, device: torch.device | None = None) -> Group:
    """The one `Group` of a process group. All of its ranks must make the first call together."""
    if process_group not in _GROUPS:
        device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        for old in [
            key for key, each in _GROUPS.items() if key and each.registered and not _torch.group_exists(key)
        ]:
            _GROUPS.pop(old).channel.close("The process group of this model has been destroyed.")
        _GROUPS[process_group] = Group(process_group, device)
    return _GROUPS[process_group]


def any_rank(process_group: dist.ProcessGroup | None, action: str, flag: bool) -> bool:
    """Whether `flag` is true on any rank of the group (None: the default). All ranks must call it."""
    return bool(group_for(process_group or dist.group.WORLD).channel.agree(action, bits=int(flag)).bits)
