"""`shm`: CPU ranks of one host compute from one shared copy of each flat parameter.

Each rank owns and writes its slice of it, and only between `close` and `open`, which are barriers.
So a gather moves nothing. Gradients go through two shared slots, used in turn.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..._base import _torch
from ..._base.layout import Cut
from ..._base.pages import prefault
from ...errors import OutOfStepError
from ..control.channel import Channel, Round
from ..control.group import Group
from ..pool import Buffer, Pool
from .segments import WRITERS, Region, Segments, rounded
from .transport import BATCH_BYTES, Gather, Pending, Shard, Tensors, Transport, fill_outbox, start_average

#: A batch this large waits for the one before to be read, which costs less than a second slot is worth.
ONE_SLOT_BYTES = 2**25


@dataclass(eq=False)
class _SharedShard(Shard):
    #: This rank's slices of the shared copies in other dtypes.
    casts: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)
    #: The epoch in which they were made. An exception may have left some ranks without the last.
    epoch: int = -1


class _CopyOnWrite(Gather):
    """What forward reads. A write to it stays in this process, and is undone before the next forward.

    So a forward that is refused for writing its weights has changed no rank's shard.
    """

    def __init__(self, region: Region, dtype: torch.dtype) -> None:
        super().__init__(Buffer(region.copy_on_write()), dtype)
        self._region = region
        self._refreshed_at = -1

    def refresh(self, generation: int) -> None:
        """Show the shards as they are now, unless that was done in this generation."""
        if generation == self._refreshed_at:
            return
        # A `multiprocessing` queue moves a tensor's storage to other memory, from a thread and at any time.
        if self.buffer.outside_users():
            self.buffer = Buffer(self._region.copy_on_write())
        self._region.private.refresh(generation)
        self._refreshed_at = generation


class _Slots:
    """Two shared buffers, which batches of operations use in turn.

    A rank posts the round of a batch only after it has read all of the batch before. So when that
    round is in, the older slot is free to be written again.
    """

    def __init__(self, segments: Segments, channel: Channel, batch_bytes: int) -> None:
        self._segments, self._channel, self._batch_bytes = segments, channel, batch_bytes
        self.epoch = channel.epoch
        self._buffers: list[Buffer | None] = [None, None]
        self._turn = 0
        self._used = 0  # bytes of the batch so far
        self._readers: collections.deque[Callable[[], None]] = collections.deque()
        self._round: Round | None = None
        self._action = ""

    @property
    def filling(self) -> bool:
        return bool(self._used) and self._round is None

    def claim(self, nbytes: int, action: str) -> tuple[Buffer, int]:
        """Room in the batch: a buffer, and the byte at which the room begins."""
        buffer, nbytes = self._buffers[self._turn], rounded(nbytes)
        if self._used and not (self.filling and buffer is not None and self._used + nbytes <= buffer.nbytes):
            self.finish()
        if nbytes >= ONE_SLOT_BYTES:
            self._channel.agree(action)
            self.rewind()
        self._channel.note(action)
        buffer = self._buffers[self._turn]
        if buffer is None or buffer.nbytes < nbytes:
            region = self._segments.allocate(max(nbytes, 2 * self._batch_bytes))
            buffer = self._buffers[self._turn] = Buffer(region.shared)
        start, self._used, self._action = self._used, self._used + nbytes, action
        return buffer, start

    def written(self, read: Callable[[], None]) -> Pending:
        """This rank has written its part of the room. `read` will run once all ranks have."""
        readers = self._readers
        readers.append(read)
        if self._used >= self._batch_bytes:
            self._round = self._channel.post(self._action)
        return lambda: self.finish() if readers else None

    def finish(self) -> None:
        if self.epoch != self._channel.epoch:
            raise OutOfStepError(self._channel.last_mismatch)
        self._round = self._round or self._channel.post(self._action)
        self._channel.collect(self._round)
        while self._readers:
            self._readers.popleft()()
        self._readers, self._round, self._used, self._turn = collections.deque(), None, 0, self._turn ^ 1

    def rewind(self) -> None:
        """After a barrier both slots are free. A model of one unit then touches only the first."""
        if not self._used:
            self._turn = 0

    def abandon(self) -> None:
        """Forget the batch. After an exception the ranks may not have got equally far with it."""
        self._readers.clear()
        self._round, self._used = None, 0
        self.epoch = -1  # a slower rank may still read either slot, so take new ones


class ShmTransport(Transport):
    name = "shm"

    def __init__(self, group: Group, pool: Pool, segments: Segments) -> None:
        super().__init__(group, pool)
        self._segments = segments
        self._slots = self._new_slots()
        #: Grows when the shards may have changed, or a failed pass may have written what it gathered.
        self._generation = 0

    def lookahead(self, nbytes: int) -> int:
        return 0

    def has_room(self) -> bool:
        return self._slots.filling

    def abandon(self, action: str) -> None:
        self._generation += 1
        self._slots.abandon()
        super().abandon(action)

    def reserve(self, sizes: list[int]) -> contextlib.AbstractContextManager[None]:
        return self._segments.reserve(sizes)

    def allocate(self, cut: Cut, pieces: Sequence[torch.Tensor], offload: bool) -> Shard:
        dtype = pieces[0].dtype
        local, region = self._share(cut, dtype)
        if region.file is not None and self.group.size <= WRITERS:
            for piece in cut.own.filled:
                region.write((cut.before.numel + piece.offset) * dtype.itemsize, pieces[piece.param])
        else:
            prefault(local)
            Buffer(local.untyped_storage()).fill(cut.own, dtype, pieces, already_cut=True)
        return _SharedShard(cut, local, offload, {dtype: _CopyOnWrite(region, dtype)})

    def publish(self, shard: Shard, dtype: torch.dtype) -> None:
        assert isinstance(shard, _SharedShard)
        if shard.epoch != self.channel.epoch:
            own = shard.local.dtype
            shard.resident, shard.casts, shard.epoch = {own: shard.resident[own]}, {}, self.channel.epoch
        if dtype not in shard.resident:
            local, region = self._share(shard.cut, dtype)
            prefault(local)
            shard.casts[dtype], shard.resident[dtype] = local, _CopyOnWrite(region, dtype)
        if dtype in shard.casts:
            shard.casts[dtype].copy_(shard.local)

    def open(self, action: str, moved: int = 0) -> int:
        self._generation += 1
        return self.channel.agree(action, bits=moved).bits

    def reopen(self, action: str) -> None:
        self.channel.agree(action)

    def close(self, action: str, bits: int = 0, *, may_defer: bool = False) -> int:
        bits = self.channel.agree(action, bits=bits).bits
        self._slots.rewind()
        return bits

    def gather(self, shard: Shard, dtype: torch.dtype, unit: str) -> Gather:
        if dtype not in shard.resident:  # the shard was replaced between a forward and its backward
            self.publish(shard, dtype)
            self.open(f"cast {unit}")
        whole = shard.resident[dtype]
        assert isinstance(whole, _CopyOnWrite)
        whole.refresh(self._generation)
        return whole

    @contextlib.contextmanager
    def assemble(
        self, pieces: Tensors, cut: Cut, dtype: torch.dtype, action: str
    ) -> Iterator[list[torch.Tensor]]:
        slot, start = self._claim(cut.whole.numel, dtype, action)
        slot.fill(cut.own, dtype, pieces, start + cut.before.numel, already_cut=True)
        self._slots.finish()
        yield slot.views(cut.whole, dtype, start)

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        rank, size, numel = cut.rank, self.group.size, cut.own.numel
        if size == 1:
            out.fill(cut.own, dtype, grads)
            return lambda: None
        outbox = (size - 1) * numel
        slot, start = self._claim(size * outbox, dtype, f"reduced the gradients of {unit}")
        fill_outbox(slot, grads, cut, dtype, start + rank * outbox)
        starts = [
            start + peer * outbox + (rank - (rank > peer)) * numel for peer in range(size) if peer != rank
        ]
        return self._slots.written(start_average(out, grads, cut, dtype, slot, starts))

    def _new_slots(self) -> _Slots:
        return _Slots(self._segments, self.channel, self.group.size * BATCH_BYTES)

    def _claim(self, numel: int, dtype: torch.dtype, action: str) -> tuple[Buffer, int]:
        if self._slots.epoch != self.channel.epoch:  # the ranks may disagree on the turn and the sizes
            self._slots = self._new_slots()
        slot, start = self._slots.claim(numel * dtype.itemsize, action)
        return slot, start // dtype.itemsize

    def _share(self, cut: Cut, dtype: torch.dtype) -> tuple[torch.Tensor, Region]:
        """A new shared flat parameter: this rank's slice to write, and the whole."""
        region = self._segments.allocate(cut.whole.numel * dtype.itemsize)
        begin = cut.before.numel * dtype.itemsize
        # A storage of its own, or `torch.save` of a parameter would write every rank's slice.
        own = region.shared[begin : begin + cut.own.numel * dtype.itemsize]
        with _torch.inference_mode(False):
            local = torch.empty(0, dtype=dtype, device="cpu").set_(own)
        return local, region
