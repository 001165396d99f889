"""One strategy's memory and traffic, from a dry run of some steps against the runtime's own pool."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from .._comm import choose_transport
from .._comm.options import HYBRID, RESHARDING
from .._comm.pool import Buffer, Pool
from .._comm.transports.p2p import P2PTransport
from .._comm.transports.shm import ONE_SLOT_BYTES
from ..api import BackwardPrefetch, ShardingStrategy
from .units import Flat, Node, Settings


@dataclass(frozen=True)
class Cluster:
    world_size: int
    ranks_per_host: int
    device: str
    #: As asked for, so perhaps `"auto"`.
    transport: str

    def shard_ranks(self, strategy: ShardingStrategy) -> int:
        if strategy is ShardingStrategy.NO_SHARD:
            return 1
        return self.ranks_per_host if strategy in HYBRID else self.world_size

    def transport_for(self, ranks: int) -> str:
        """What the wrapper would choose for a shard group of this size."""
        if self.device != "cpu" and self.transport in ("shm", "p2p"):
            raise ValueError(f"transport={self.transport!r} is for the CPU, but device is {self.device!r}.")
        apart = ranks > self.ranks_per_host
        obstacle = "it needs all ranks on one host, and ranks_per_host is less" if apart else None
        name = self.transport if ranks > 1 else "auto"
        return choose_transport(name, ranks, self.device, True, lambda: obstacle)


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
    """The sizes of a flat parameter under one strategy, and its state in the dry run."""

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
    holders: int = 0
    gathered: list[Buffer] | None = None

    @classmethod
    def of(cls, flat: Flat, strategy: ShardingStrategy, cluster: Cluster) -> "_Handle":
        ranks, precision = cluster.shard_ranks(flat.settings.strategy or strategy), flat.settings.precision
        low, numel = precision.param_dtype, flat.layout(ranks).shard_numel
        return cls(
            ranks,
            cluster.world_size // ranks,
            cluster.transport_for(ranks),
            flat.settings.offloaded,
            flat.params[0].requires_grad,
            stored=numel * flat.itemsize(),
            computed=numel * flat.itemsize(low),
            reduced=numel * flat.itemsize(precision.reduce_dtype, low),
            grad=numel * flat.itemsize(low if precision.keep_low_precision_grads else None),
            summing=2 * flat.tied * flat.itemsize(low),
        )

    @property
    def lookahead(self) -> int:
        return P2PTransport.lookahead(self.stored) if self.transport == "p2p" else 1


def estimate(
    model: nn.Module, units: list[Node], strategy: ShardingStrategy, cluster: Cluster, state_copies: float
) -> Estimate:
    handles = {flat: _Handle.of(flat, strategy, cluster) for unit in units for flat in unit.own}
    run = _DryRun(units[0], handles, strategy, cluster.device == "cpu")
    for step in range(3):  # the pool settles once prefetching has begun, which takes a step
        run.step(prefetch_forward=step > 0)

    sharded = {id(param) for flat in handles for param in flat.params}
    ignored = [param for param in model.parameters() if id(param) not in sharded]
    ignored_grads = sum(param.nbytes for param in ignored if param.requires_grad)
    trained = [handle for handle in handles.values() if handle.trains]
    offloaded = [handle for handle in handles.values() if handle.offloaded and cluster.device != "cpu"]
    return Estimate(
        cluster.transport_for(cluster.shard_ranks(strategy)),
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


class _DryRun:
    """Takes and gives back buffers as a step does, when each unit is called once and in order.

    That small units are reduced in batches is left out, as a batch is too small to matter.
    """

    def __init__(
        self, root: Node, handles: dict[Flat, _Handle], strategy: ShardingStrategy, on_cpu: bool
    ) -> None:
        self._root, self._handles, self._strategy, self._on_cpu = root, handles, strategy, on_cpu
        self._pool = Pool(torch.device("cpu"))
        self._pool.device = torch.device("meta")
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._reductions: list[list[list[Buffer]]] = []  # for each, the buffers that its stages give back
        self.traffic = self.whole_gradients = 0

    def held(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def step(self, prefetch_forward: bool) -> None:
        self.traffic = 0
        tape = list(self._calls(self._root))
        first_call: dict[_Handle, int] = {}  # which reduces, for all that use the handle
        for at, (unit, begins) in enumerate(tape):
            if begins:
                first_call.update({each: at for each in self._of(unit) if each not in first_call})
                self._enter(unit)
                if prefetch_forward:
                    self._prefetch(unit, tape[at + 1 :], True, unit.settings.further_ahead)
            else:
                self._leave(unit, reshard=unit is not self._root and self._reshards(unit.settings))
        awake = 0
        for at in reversed(range(len(tape))):
            unit, begins = tape[at]
            trained = [handle for handle in self._of(unit) if handle.trains]
            whole = sum(handle.computed * handle.ranks for handle in trained)
            if begins:
                summing = max((handle.summing for handle in trained), default=0)
                self.whole_gradients = max(self.whole_gradients, awake + summing)
                awake -= whole
                self._leave(unit, reshard=True)
                for handle in trained:
                    if first_call[handle] == at:
                        self._reduce(handle)
            else:
                awake += whole
                self._enter(unit)
            moment = BackwardPrefetch.BACKWARD_POST if begins else BackwardPrefetch.BACKWARD_PRE
            if unit.settings.backward_prefetch is moment:
                self._prefetch(unit, tape[:at][::-1], False, 0)
        while self._reductions:
            self._advance()

    def _calls(self, unit: Node) -> Iterator[tuple[Node, bool]]:
        """Each call twice: where it begins (True) and where it ends."""
        yield unit, True
        for child in unit.children:
            yield from self._calls(child)
        yield unit, False

    def _of(self, unit: Node) -> list[_Handle]:
        return [self._handles[flat] for flat in unit.flats]

    def _reshards(self, settings: Settings) -> bool:
        return (settings.strategy or self._strategy) in RESHARDING

    def _enter(self, unit: Node) -> None:
        for handle in self._of(unit):
            handle.holders += 1
            self._gather(handle)

    def _leave(self, unit: Node, reshard: bool) -> None:
        for handle in self._of(unit):
            handle.holders -= 1
            if reshard and not handle.holders and handle.gathered is not None:
                self._give(handle.gathered)
                handle.gathered = None

    def _prefetch(self, unit: Node, events: list[tuple[Node, bool]], begins: bool, more: int) -> None:
        count = min((handle.lookahead + more for handle in self._of(unit)), default=0)
        coming = (each for each, flag in events if flag is begins and each.flats)
        for _, each in zip(range(count), coming, strict=False):
            for handle in self._of(each):
                self._gather(handle)

    def _gather(self, handle: _Handle) -> None:
        if handle.gathered is None:
            in_place = handle.transport == "shm" or (
                handle.transport == "local" and handle.computed == handle.stored and not handle.offloaded
            )
            handle.gathered = [] if in_place else [self._take(handle.computed * handle.ranks)]
            self.traffic += 0 if in_place else handle.computed * (handle.ranks - 1)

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
