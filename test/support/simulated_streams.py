"""An accelerator's streams, simulated on the CPU, to find races without a GPU.

`Simulation` lets everything run at once, as the CPU does, and writes down on which timeline each byte
would have been read or written. `first_race` replays that trace with vector clocks. So one run answers
for every interleaving, and for the same run with any one wait left out.

What it assumes of the real thing:

- Work on a stream follows earlier work on that stream, and whatever the host had seen finish by then.
- The host computes on offloaded tensors. It waits for a copy unless that is `non_blocking`.
- The caching allocator hands freed memory straight to the stream that allocated it, and knows no other.
- NCCL runs a collective on the current stream. Gloo runs it on a stream of its own, which starts after
  the current one and which `Work.wait` makes the current one follow.
"""

import collections
import contextlib
import functools
import itertools
import sys
import weakref
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from fsdp_flat._comm import Group, Transport, streams
from fsdp_flat._comm.pool import Buffer, Pool

HOST, COMPUTE = "host", "compute"
aten = torch.ops.aten
# These neither read nor write, though their schemas do not say that they are views.
_NO_ACCESS = {aten.set_, aten._unsafe_view, aten.empty_like, aten.new_empty, aten.new_empty_strided}


class Access(NamedTuple):
    timeline: str
    storage: int
    start: int
    end: int
    writes: bool
    what: str


class Record(NamedTuple):
    timeline: str
    event: int


class Wait(NamedTuple):
    timeline: str
    event: int
    site: tuple[str, int] | None  # the file and line that asked for it


class Allocation(NamedTuple):
    nbytes: int  # of device memory, and negative when it is freed


class Memory(NamedTuple):
    serial: int
    home: str  # the host, or the stream that allocated it
    nbytes: int


def first_race(trace, without=()):
    """Describe the first two accesses that conflict and are not ordered, ignoring the waits at some sites."""
    seen = collections.defaultdict(dict)  # storage -> timeline -> (start, end, writes) -> (time, access)
    for new, clock in replay(trace, without):
        timelines = seen[new.storage]
        for timeline, accesses in timelines.items():
            for time, old in accesses.values() if timeline != new.timeline else ():
                overlap = old.start < new.end and new.start < old.end
                if time > clock.get(timeline, 0) and overlap and (old.writes or new.writes):
                    return f"{_describe(new)} is not ordered after {_describe(old)}"
        timelines.setdefault(new.timeline, {})[new.start, new.end, new.writes] = clock[new.timeline], new
    return None


def replay(trace, without=()):
    """Yield each access with its clock: how many accesses of each timeline are sure to have happened."""
    clocks = collections.defaultdict(dict)
    events = {}
    told = set()  # the streams that know all that the host does
    for entry in trace:
        if type(entry) is Allocation or (type(entry) is Wait and entry.site in without):
            continue
        timeline = entry.timeline
        clock = clocks[timeline]
        if timeline == HOST:
            told.clear()
        elif timeline not in told:
            told.add(timeline)
            _join(clock, clocks[HOST])
        if type(entry) is Record:
            events[entry.event] = dict(clock)
        elif type(entry) is Wait:
            _join(clock, events[entry.event])
        else:
            clock[timeline] = clock.get(timeline, 0) + 1
            yield entry, clock


def _join(clock, other):
    for timeline, time in other.items():
        if time > clock.get(timeline, 0):
            clock[timeline] = time


def _describe(access):
    return f"{access.what} ({'write' if access.writes else 'read'} on {access.timeline})"


class Simulation(streams.Streams):
    """Stands in for the CPU's streams inside `installed`. Wrap the model there."""

    caches_memory = True

    def __init__(self, backend, offload):
        self.trace = []
        #: How many buffers were allocated, by the pool or for gradients.
        self.buffers_allocated = 0
        self.backend, self._offload = backend, offload
        #: Whether NCCL's host goes on though no other rank has launched its collective. It gets no result.
        self.runs_ahead = False
        self._current = COMPUTE
        self._serials = itertools.count(1)
        self._memory = {}
        self._works = {}
        self._allocating_on_host = self._lending = False

    @contextlib.contextmanager
    def on(self, lane):
        before = self._current
        self._current = self._timeline(lane)
        try:
            yield
        finally:
            self._current = before

    def record(self, lane=None):
        return self._record(self._timeline(lane))

    def wait(self, event, lane=None):
        self._follow(self._timeline(lane), event, _caller())

    def block(self, event):
        self._follow(HOST, event, _caller())

    @contextlib.contextmanager
    def installed(self):
        wrappers = [
            (Transport, "allocate", self._allocate_shard),
            (Buffer, "allocate", self._allocate_buffer),
            (Buffer, "over", lambda _, owner: Buffer(owner)),  # only the CPU puts a storage in between
            (Pool, "take", self._take),
            (Pool, "give", self._give),
            (dist.Work, "wait", self._wait_for_work),
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(streams.BY_DEVICE, {torch.device("cpu"): self}))
            for owner, name, wrapper in wrappers:
                stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), wrapper)))
            if self.backend == "nccl":
                stack.enter_context(mock.patch.object(Group, "runs_on_host", lambda *_: False))
            stack.enter_context(_Observer(self))
            yield self

    def observe(self, op, args, kwargs, result):
        """Write down what an operator has read, written and allocated."""
        if op.is_view or op.overloadpacket in _NO_ACCESS:
            reads, writes = [], []
        else:
            reads, writes = _operands(op, args, kwargs)
        homes = {self._memory_of(tensor).home == HOST for tensor in (*reads, *writes)}
        on_host = homes == {True} if homes else self._allocating_on_host
        timeline = HOST if on_host else self._current
        # An output is new unless its memory is known. Its place may have been in use until now.
        allocates = not (op.is_view or op.overloadpacket is aten.set_ or op.namespace == "c10d")
        for tensor in _tensors(result) if allocates else ():
            if tensor.untyped_storage()._cdata not in self._memory:
                self._memory_of(tensor, timeline)
                writes.append(tensor)
        if op.namespace == "c10d" and self.backend == "gloo":
            timeline = f"gloo {next(self._serials)}"
            self._follow(timeline, self.record())
        for tensors, written in (reads, False), (writes, True):
            for tensor in tensors:
                if tensor.numel():
                    memory = self._memory_of(tensor)
                    self.trace.append(Access(timeline, memory.serial, *_extent(tensor), written, op.__name__))
        if timeline.startswith("gloo"):
            self._works[_work_in(result)] = self._record(timeline)
        elif not on_host:
            non_blocking = op is aten.copy_.default and args[2:] == (True,)
            if op is aten._local_scalar_dense.default or (True in homes and not non_blocking):
                self._follow(HOST, self.record())

    def _timeline(self, lane):
        return self._current if lane is None else lane.name.lower()

    def _record(self, timeline):
        event = next(self._serials)
        self.trace.append(Record(timeline, event))
        return event

    def _follow(self, timeline, event, site=None):
        if event is not None:
            self.trace.append(Wait(timeline, event, site))

    def _memory_of(self, tensor, home=COMPUTE):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memory:
            self._memory[storage._cdata] = Memory(next(self._serials), home, storage.nbytes())
            self.trace.append(Allocation(0 if home == HOST else storage.nbytes()))
            weakref.finalize(storage, self._free, storage._cdata)
        return self._memory[storage._cdata]

    def _free(self, key):
        serial, home, nbytes = self._memory.pop(key)
        if home != HOST:  # the allocator of pinned memory waits for the copies that use it
            self.trace += [
                Access(home, serial, 0, nbytes, True, "reuse of freed memory"),
                Allocation(-nbytes),
            ]

    # Every tensor is on the CPU here, so which ones stand for the host's is told by who allocates them.

    def _allocate_shard(self, allocate, transport, cut, dtype, offload):
        with mock.patch.object(self, "_allocating_on_host", offload):
            return allocate(transport, cut, dtype, offload)

    def _allocate_buffer(self, allocate, *args, **kwargs):
        self.buffers_allocated += 1
        with mock.patch.object(self, "_allocating_on_host", self._offload and not self._lending):
            return allocate(*args, **kwargs)

    def _take(self, take, *args, **kwargs):
        self._lending = True
        buffer = take(*args, **kwargs)
        self._lending = False
        return buffer

    def _give(self, give, pool, buffer, *args, **kwargs):
        if not buffer.outside_users():
            with _disable_current_modes():
                buffer.memory.data.fill_(0xFF)  # NaN in every floating-point dtype
        return give(pool, buffer, *args, **kwargs)

    def _wait_for_work(self, wait, work, *args, **kwargs):
        if self.runs_ahead:
            return True
        with _disable_current_modes():  # gloo finishes some collectives here, with temporaries of its own
            done = wait(work, *args, **kwargs)
        self._follow(self._current, self._works.pop(work, None))
        return done


class _Observer(TorchDispatchMode):
    def __init__(self, simulation):
        super().__init__()
        self._simulation = simulation

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" and self._simulation.backend == "nccl":
            result = _run_on_copies(op, args)
        else:
            result = op(*args, **kwargs or {})
        self._simulation.observe(op, args, kwargs or {}, result)
        return result


def _run_on_copies(op, args):
    """Gloo does the work, but must not keep views of the tensors for a while, since NCCL makes none."""
    copies = tree_map_only(torch.Tensor, torch.clone, args)
    result = op(*copies)
    _work_in(result).wait()
    for tensor, copy in zip(_tensors(args[0]), _tensors(copies[0]), strict=True):
        tensor.data.copy_(copy)
    return result


def _work_in(result):
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def _around(original, wrapper):
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def _caller():
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


@functools.cache
def _arguments(op):
    """Each argument's name, and whether it is written. A collective writes its first, without saying so."""
    return [
        (argument.name, index == 0 if op.namespace == "c10d" else argument.is_write)
        for index, argument in enumerate(op._schema.arguments)
    ]


def _operands(op, args, kwargs):
    reads, writes = [], []
    for index, (name, written) in enumerate(_arguments(op)):
        (writes if written else reads).extend(
            _tensors(args[index] if index < len(args) else kwargs.get(name))
        )
    return reads, writes


def _extent(tensor):
    first, size = tensor.storage_offset(), tensor.element_size()
    last = first + sum(
        (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * size, (last + 1) * size
