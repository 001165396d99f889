"""The interface by which shards and gradients travel, and the steps that transports share."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._base import _torch
from ..._base.layout import Cut
from ..control.group import Group
from ..pool import Buffer, Pool
from ..streams import Event, Lane

#: Finishes an operation on the host, and returns the event after which its result may be read.
Pending = Callable[[], Event]
#: One tensor for each parameter of a flat parameter. None stands for zeros.
Tensors = Sequence[torch.Tensor | None]
#: Small units are sent on without waiting for each other, until they add up to this much.
BATCH_BYTES = 2**19


@dataclass(eq=False)
class Shard:
    """A rank's slice of a flat parameter."""

    cut: Cut
    local: torch.Tensor
    offloaded: bool
    #: Whole flat parameters, by dtype, that can be read where they lie.
    resident: dict[torch.dtype, "Gather"] = field(default_factory=dict)
    #: By dtype, a weak reference to a gathered copy that the program still points into. Later
    #: gathers go there, so that a kept view of a weight stays up to date, as in a plain model.
    viewed: dict[torch.dtype, Callable[[], Any]] = field(default_factory=dict)


class Gather:
    """A whole flat parameter, where the parameters always lie."""

    #: Whether the memory is only lent.
    pooled = False

    def __init__(self, buffer: Buffer, dtype: torch.dtype) -> None:
        self.buffer, self.dtype = buffer, dtype

    def wait(self) -> Buffer:
        """Let the compute stream read the buffer."""
        return self.buffer

    def release(self) -> None:
        """The unit is done with it for now."""


class _Pooled(Gather):
    """A whole flat parameter that is in a buffer of the pool, or on its way there."""

    pooled = True

    def __init__(
        self,
        buffer: Buffer,
        dtype: torch.dtype,
        pool: Pool,
        pending: Pending,
        unit: str,
        shard: Shard | None = None,
    ) -> None:
        super().__init__(buffer, dtype)
        self._pool, self._unit, self._shard = pool, unit, shard
        self._pending: Pending | None = pending

    def wait(self) -> Buffer:
        if self._pending is not None:
            with _torch.profiler_label("wait", self._unit):
                self._pool.streams.wait(self._pending())
            self._pending = None
        return self.buffer

    def release(self) -> None:
        # Even a gather that nothing used is waited for: it reads the shard, which may change next.
        buffer, shard = self.wait(), self._shard
        if shard is not None and self.dtype in shard.viewed:
            return  # the memory is the program's
        if shard is not None and buffer.outside_users():
            shard.viewed[self.dtype] = weakref.ref(buffer.owner)
        self._pool.give(buffer, self._pool.streams.record())


class Transport:
    """Moves data within one group. Every rank makes the same calls in the same order.

    Gathers and reductions happen between `open` and `close`, and shards change only outside.
    `action` and `unit` are the words for a call when ranks disagree.
    """

    name: str

    def __init__(self, group: Group, pool: Pool) -> None:
        self.group, self.pool = group, pool
        self.channel, self.streams, self.device = group.channel, pool.streams, pool.device
        self._last_upload: Event = None

    def lookahead(self, nbytes: int) -> int:
        """How many units of this size to gather ahead, to keep the link busy."""
        return 1

    def has_room(self) -> bool:
        """Whether another reduction should start before those under way are finished."""
        return False

    def reserve(self, sizes: list[int]) -> contextlib.AbstractContextManager[None]:
        """Announce the bytes of the flat parameters that will be allocated inside the context."""
        return contextlib.nullcontext()

    def allocate(self, cut: Cut, pieces: Sequence[torch.Tensor], offload: bool) -> Shard:
        """A new shard, from this rank's piece of each parameter. They have one dtype."""
        device, dtype = torch.device("cpu") if offload else self.device, pieces[0].dtype
        local = torch.empty(cut.own.numel, dtype=dtype, device=device, pin_memory=device != self.device)
        Buffer(local.untyped_storage()).fill(cut.own, dtype, pieces, already_cut=True)
        return Shard(cut, local, offload)

    def publish(self, shard: Shard, dtype: torch.dtype) -> None:
        """Before `open`: get ready for the shard's present values to be gathered in `dtype`."""

    def open(self, action: str, moved: int = 0) -> int:
        """Begin to read shards. `moved` marks those to allocate anew; returns which of them must be."""
        self.channel.note(action)
        self.follow_compute()
        return moved

    def reopen(self, action: str) -> None:
        """After allocating what `open` returned, which may differ between ranks that share no memory."""
        self.follow_compute()

    def follow_compute(self) -> None:
        """Make gathers follow whatever the compute stream has done to the shards."""
        self.streams.wait(self.streams.record(), Lane.GATHER)

    def close(self, action: str, bits: int = 0, *, may_defer: bool = False) -> int:
        """Stop reading shards, and check that the ranks agree. Returns the OR of their `bits`.

        With `may_defer`, a host that runs ahead of its device leaves the check to the next round.
        """
        self.finish_uploads()
        posted = self.channel.post(action, bits=bits)
        if not may_defer or self.group.runs_on_host(self.device):
            self.channel.collect(posted)
        else:  # forwards that no backward follows must not pile up rounds
            self.channel.collect_before(posted)
        return posted.bits

    def abandon(self, action: str) -> None:
        """In place of `close`, after an exception: tell the other ranks, and do not wait for them.

        Operations under way may then be dropped, with their buffers. It can be called again.
        """
        self.channel.fail(action)
        for lane in Lane:  # the allocator will reuse that memory on the compute stream
            self.streams.wait(self.streams.record(lane))

    def finish_uploads(self) -> None:
        # The host may write an offloaded shard at any time from now on.
        self.streams.block(self._last_upload)
        self._last_upload = None

    def gather(self, shard: Shard, dtype: torch.dtype, unit: str) -> Gather:
        """Start to assemble the whole flat parameter in `dtype`."""
        cut, streams = shard.cut, self.streams
        lane = Lane.UPLOAD if shard.offloaded else Lane.GATHER
        buffer = self._viewed(shard, dtype, lane) or self.pool.take(cut.whole.numel * dtype.itemsize, lane)
        with streams.on(lane):
            buffer.flat(dtype, cut.own.numel, cut.before.numel).copy_(shard.local, non_blocking=True)
        uploaded = streams.record(lane) if shard.offloaded else None
        self._last_upload = uploaded or self._last_upload
        pending = self._all_gather(buffer, cut.own.numel * dtype.itemsize, uploaded, f"gathered {unit}")
        return _Pooled(buffer, dtype, self.pool, pending, unit, shard)

    def _viewed(self, shard: Shard, dtype: torch.dtype, lane: Lane) -> Buffer | None:
        if dtype not in shard.viewed:
            return None
        if (owner := shard.viewed[dtype]()) is None:
            del shard.viewed[dtype]
            return None
        self.streams.wait(self.streams.record(), lane)  # the compute stream may be reading the view
        return Buffer.over(owner)

    @contextlib.contextmanager
    def assemble(
        self, pieces: Tensors, cut: Cut, dtype: torch.dtype, action: str
    ) -> Iterator[list[torch.Tensor]]:
        """Join any tensors that are cut like the parameters. The result lasts only for the context."""
        buffer = self.pool.take(cut.whole.numel * dtype.itemsize)
        buffer.fill(cut.own, dtype, pieces, cut.before.numel, already_cut=True)
        self.channel.agree(action)
        pending = self._all_gather(buffer, cut.own.numel * dtype.itemsize, self.streams.record(), action)
        gather = _Pooled(buffer, dtype, self.pool, pending, action)
        yield gather.wait().views(cut.whole, dtype)
        gather.release()

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        """Start to average whole gradients over the ranks, in `dtype`, into this rank's shard of them.

        The compute stream must be free to write `out`.
        """
        raise NotImplementedError

    def _all_gather(self, buffer: Buffer, shard_bytes: int, after: Event, action: str) -> Pending:
        """Start to fill in the other ranks' shards, on the gather stream once `after` has passed."""
        raise NotImplementedError


def fill_outbox(outbox: Buffer, grads: Tensors, cut: Cut, dtype: torch.dtype, start: int = 0) -> None:
    """Write the other ranks' shards of the gradients end to end, leaving out this rank's."""
    if cut.before.numel:
        outbox.fill(cut.before, dtype, grads, start)
    if cut.after.numel:
        outbox.fill(cut.after, dtype, grads, start + cut.before.numel)


def start_average(
    out: Buffer, grads: Tensors, cut: Cut, dtype: torch.dtype, inbox: Buffer, starts: list[int]
) -> Callable[[], None]:
    """Take this rank's shard of `grads`. The call returned writes its mean with those at `starts`."""
    out.fill(cut.own, dtype, grads)
    mean = out.flat(dtype, cut.own.numel)
    return lambda: average_into(mean, [inbox.flat(dtype, cut.own.numel, start) for start in starts])


def average_into(mean: torch.Tensor, others: Sequence[torch.Tensor]) -> None:
    """A running mean: one pass for each other rank, none to divide, and no sum that could overflow."""
    for count, other in enumerate(others, start=2):
        mean.lerp_(other, 1 / count)
