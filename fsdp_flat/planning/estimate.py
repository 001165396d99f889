"""One strategy's memory and traffic, from a dry run of some steps against the runtime's own pool."""

import weakref
from dataclasses import dataclass, replace

import torch
from torch import nn

from .._comm import choose_transport
from .._comm.options import Options
from .._comm.pool import Buffer, Pool
from .._comm.transports.p2p import P2PTransport
from .._comm.transports.shm import ONE_SLOT_BYTES
from .._runtime.schedule import Schedule, ScheduledCall, Step, forward_lookahead, stays_for_backward
from ..api import ShardingStrategy
from .units import Flat, Node


@dataclass(frozen=True)
class Cluster:
    world_size: int
    ranks_per_host: int
    device: str

    def shard_ranks(self, options: Options) -> int:
        if options.sharding_strategy is ShardingStrategy.NO_SHARD:
            return 1
        return self.ranks_per_host if options.hybrid else self.world_size

    def transport_for(self, options: Options) -> str:
        """What the wrapper would choose."""
        name, ranks = options.transport, self.shard_ranks(options)
        if self.device != "cpu" and name in ("shm", "p2p"):
            raise ValueError(f"transport={name!r} is for the CPU, but device is {self.device!r}.")
        apart = ranks > self.ranks_per_host
        obstacle = "it needs all ranks on one host, and ranks_per_host is less" if apart else None
        return choose_transport(name if ranks > 1 else "auto", ranks, self.device, True, lambda: obstacle)


@dataclass(frozen=True)
class Estimate:
    """Bytes for each rank. Memory that ranks share is divided among them."""

    transport: str
    parameters: int
    gradients: int
    optimizer_state: int
    #: The modules' buffers, and those that shards and gradients travel in.
    buffers: int
    #: The part of the four above that `cpu_offload` keeps off the accelerator.
    offloaded: int
    #: The most that autograd's whole gradients add during a backward.
    backward: int
    #: What the rank sends in one step. It receives as much.
    traffic: int

    @property
    def held(self) -> int:
        """What stays on the device from step to step."""
        return self.parameters + self.gradients + self.optimizer_state + self.buffers - self.offloaded

    @property
    def peak(self) -> int:
        return self.held + self.backward


@dataclass(eq=False)
class _Handle:
    """The sizes of a flat parameter under one strategy."""

    ranks: int
    replicas: int
    transport: str
    offloaded: bool
    trains: bool
    #: The bytes of a shard as it is stored, computed with, reduced, and left in `.grad`.
    stored: int
    computed: int
    reduced: int
    grad: int
    #: What a tied weight adds in backward: a second gradient, and the sum of the two.
    summing: int
    lookahead: int

    @classmethod
    def of(cls, flat: Flat, unit: Node, options: Options, cluster: Cluster) -> "_Handle":
        ranks, transport = cluster.shard_ranks(options), cluster.transport_for(options)
        precision, numel = options.mixed_precision, unit.layout(flat, ranks).shard_numel
        low, stored = precision.param_dtype, numel * flat.itemsize()
        return cls(
            ranks,
            cluster.world_size // ranks,
            transport,
            options.cpu_offload.offload_params,
            flat.params[0].requires_grad,
            stored=stored,
            computed=numel * flat.itemsize(low),
            reduced=numel * flat.itemsize(precision.reduce_dtype, low),
            grad=numel * flat.itemsize(low if precision.keep_low_precision_grads else None),
            summing=2 * flat.tied * flat.itemsize(low),
            lookahead=P2PTransport.lookahead(stored) if transport == "p2p" else 1,
        )


_Call = ScheduledCall[_Handle]


def estimate(
    model: nn.Module, units: list[Node], strategy: ShardingStrategy, cluster: Cluster, state_copies: float
) -> Estimate:
    options = {
        unit: unit.options if unit.own_strategy else replace(unit.options, sharding_strategy=strategy)
        for unit in units
    }
    handles = {flat: _Handle.of(flat, unit, options[unit], cluster) for unit in units for flat in unit.own}
    schedule: Schedule[_Call] = Schedule()

    def record(unit: Node) -> None:
        needed = [handles[flat] for flat in unit.flats]
        call = schedule.begin(_Call(options[unit], needed, [each for each in needed if each.trains]))
        call.needs_weights = bool(needed)  # gradients are taken to pass through frozen units
        for child in unit.children:
            record(child)
        schedule.end(call)

    record(units[0])
    run = _Costs(cluster.device == "cpu")
    for step in range(3):  # the pool settles once prefetching has begun, which takes a step
        run.step(schedule, prefetch_forward=step > 0)

    sharded = {id(param) for flat in handles for param in flat.params}
    ignored = [param for param in model.parameters() if id(param) not in sharded]
    ignored_grads = sum(param.nbytes for param in ignored if param.requires_grad)
    trained = [handle for handle in handles.values() if handle.trains]
    offloaded = [handle for handle in handles.values() if handle.offloaded and cluster.device != "cpu"]
    return Estimate(
        cluster.transport_for(options[units[0]]),
        parameters=sum(handle.stored for handle in handles.values()) + sum(param.nbytes for param in ignored),
        gradients=sum(handle.grad for handle in trained) + ignored_grads,
        optimizer_state=round(state_copies * (sum(handle.stored for handle in trained) + ignored_grads)),
        buffers=run.held()
        + _shared_buffers(list(handles.values()))
        + sum(buffer.nbytes for buffer in model.buffers()),
        offloaded=round(sum(h.stored + h.trains * (h.grad + state_copies * h.stored) for h in offloaded)),
        backward=run.whole_gradients,
        traffic=run.traffic,
    )


def _shared_buffers(handles: list[_Handle]) -> int:
    """A rank's part of what `shm` holds outside the pool: casts, and the two slots of each group."""
    shared = [handle for handle in handles if handle.transport == "shm"]
    nbytes = sum(handle.computed for handle in shared if handle.computed != handle.stored)
    for ranks in {handle.ranks for handle in shared}:
        sent = sorted(each.reduced * (ranks - 1) for each in shared if each.trains and each.ranks == ranks)
        second = [each for each in sent[:-1] if each * ranks < ONE_SLOT_BYTES]
        nbytes += max(sent, default=0) + max(second, default=0)
    return nbytes


class _Costs:
    """Takes and gives back buffers, and counts bytes, as the schedule has a step do.

    That small units are reduced in batches is left out, as a batch is too small to matter.
    """

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._pool = Pool(torch.device("cpu"))
        self._pool.device = torch.device("meta")
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._gathered: dict[_Handle, list[Buffer]] = {}
        self._running: list[_Call] = []
        self._reductions: list[list[list[Buffer]]] = []  # for each, the buffers that its stages give back
        self.traffic = self.whole_gradients = 0

    def held(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def step(self, schedule: Schedule[_Call], prefetch_forward: bool) -> None:
        self.traffic = 0
        coming = [call for at, call in enumerate(schedule.events) if at == call.began and call.handles]
        for at, call in enumerate(schedule.events):
            if at == call.ended:
                self._leave(call, release=not stays_for_backward(call.options, outermost=not call.began))
                continue
            self._running.append(call)
            if call.handles:
                for each in coming[: 1 + prefetch_forward * forward_lookahead(call.options, call.handles)]:
                    self._gather(each)
                del coming[0]
        for at in reversed(range(len(schedule.events))):
            for step, call in schedule.backward_steps(at):
                if step is Step.RETIRE:
                    self._retire(call)
                    continue
                self._running += [call] if step is Step.WAKE else []
                self._gather(call)
        while self._reductions:
            self._advance()

    def _gather(self, call: _Call) -> None:
        for handle in call.handles:
            if handle not in self._gathered:
                in_place = handle.transport == "shm" or (
                    handle.transport == "local" and handle.computed == handle.stored and not handle.offloaded
                )
                self._gathered[handle] = [] if in_place else [self._take(handle.computed * handle.ranks)]
                self.traffic += 0 if in_place else handle.computed * (handle.ranks - 1)

    def _leave(self, call: _Call, release: bool) -> None:
        self._running = [each for each in self._running if each is not call]
        for handle in call.handles:
            if release and not any(handle in each.handles for each in self._running):
                self._give(self._gathered.pop(handle))

    def _retire(self, call: _Call) -> None:
        whole = sum(handle.computed * handle.ranks for each in self._running for handle in each.trained)
        summing = max((handle.summing for handle in call.trained), default=0)
        self.whole_gradients = max(self.whole_gradients, whole + summing)
        self._leave(call, release=True)
        for handle in call.reduces:
            self._reduce(handle)

    def _reduce(self, handle: _Handle) -> None:
        shard, others = handle.reduced, handle.reduced * (handle.ranks - 1)
        self._advance()  # a reduction lasts until the next one begins
        mean = [self._take(shard)] if handle.offloaded or handle.reduced != handle.grad else []
        if handle.transport == "collective":  # gloo receives every rank's part before it adds them
            boxes = [self._take(shard + others) for _ in range(1 + self._on_cpu)]
        else:
            boxes = [self._take(2 * others)] if handle.transport == "p2p" else []
        self._reductions.append([boxes, mean] if handle.replicas > 1 else [boxes + mean])
        self.traffic += others + 2 * shard * (handle.replicas - 1) // handle.replicas

    def _advance(self) -> None:
        for stages in self._reductions:
            self._give(stages.pop(0))
        self._reductions = [stages for stages in self._reductions if stages]

    def _take(self, nbytes: int) -> Buffer:
        buffer = self._pool.take(nbytes)
        self._buffers.add(buffer)
        return buffer

    def _give(self, buffers: list[Buffer]) -> None:
        while buffers:
            self._pool.give(buffers.pop(0), None)
