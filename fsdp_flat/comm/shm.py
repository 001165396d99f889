"""`shm`: CPU ranks of one host compute from one shared copy of each flat parameter.

Each rank owns and writes its slice of it, and only between `close` and `open`, which are barriers.
So a gather moves nothing. Gradients go through two shared slots, used in turn.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ..errors import RankError
from ..layout import Cut
from ..pool import Buffer, Pool
from .group import Group
from .segments import Segments, forget_writes
from .transport import Gather, Pending, Shard, Tensors, Transport, average_into, fill_outbox


@dataclass(eq=False)
class _SharedShard(Shard):
    #: This rank's slices of the shared copies in other dtypes.
    casts: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)


class _Guarded(Buffer):
    """What forward reads. A write to it stays in this process, until `heal` undoes it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        super().__init__(storage)
        self._clean_version = self.memory._version

    def heal(self) -> None:
        if self.memory._version != self._clean_version:
            forget_writes(self.memory)
            self._clean_version = self.memory._version


class _Resident(Gather):
    buffer: _Guarded

    def release(self) -> None:
        self.buffer.heal()  # at once, because a page may hold other units' weights too


class _Slots:
    """Two shared buffers, used in turn by a group's operations, one operation at a time.

    A rank posts the round of an operation only after it has read the slot of the one before. So
    when that round is in, the older slot is free to be written again.
    """

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._buffers: list[Buffer | None] = [None, None]
        self.turn = 0
        self.unfinished: Pending | None = None

    def next(self, nbytes: int) -> Buffer:
        if self.unfinished is not None:
            self.unfinished()
        buffer = self._buffers[self.turn]
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self._buffers[self.turn] = Buffer(self._segments.allocate(nbytes).shared)
        self.turn ^= 1
        return buffer

    def reset(self) -> None:
        """After the ranks were out of step, they may disagree on the turn and on the sizes."""
        self._buffers, self.turn, self.unfinished = [None, None], 0, None


class ShmTransport(Transport):
    name = "shm"
    lookahead = 0

    def __init__(self, group: Group, pool: Pool, segments: Segments) -> None:
        super().__init__(group, pool)
        self._segments = segments
        self._slots = _Slots(segments)
        self._epoch = self.channel.epoch

    def reserve(self, nbytes: int) -> contextlib.AbstractContextManager[None]:
        return self._segments.reserve(nbytes)

    def allocate(self, cut: Cut, dtype: torch.dtype, offload: bool) -> Shard:
        local, whole = self._share(cut, dtype)
        return _SharedShard(cut, local, offload, {dtype: whole})

    def publish(self, shard: Shard, dtype: torch.dtype) -> None:
        assert isinstance(shard, _SharedShard)
        if dtype not in shard.resident:
            shard.casts[dtype], shard.resident[dtype] = self._share(shard.cut, dtype)
        if dtype in shard.casts:
            shard.casts[dtype].copy_(shard.local)

    def open(self, action: str, moved: int = 0) -> int:
        return self.channel.agree(action, bits=moved).bits

    def close(self, action: str, bits: int = 0, *, may_defer: bool = False) -> int:
        bits = self.channel.agree(action, bits=bits).bits
        if self._slots.unfinished is None:
            self._slots.turn = 0  # so that a model of one unit touches one slot only
        return bits

    def gather(self, shard: Shard, dtype: torch.dtype, unit: str) -> Gather:
        if dtype not in shard.resident:  # the shard was replaced between a forward and its backward
            self.publish(shard, dtype)
            self.open(f"cast {unit}")
        gather = _Resident(shard.resident[dtype], dtype, None, None)
        gather.buffer.heal()
        return gather

    @contextlib.contextmanager
    def assemble(
        self, pieces: Tensors, cut: Cut, dtype: torch.dtype, action: str
    ) -> Iterator[list[torch.Tensor]]:
        slot = self._next_slot(cut.whole.numel * dtype.itemsize, action)
        slot.fill(cut.own, dtype, pieces, cut.before.numel, already_cut=True)
        self.channel.agree(action)
        yield slot.views(cut.whole, dtype)

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        action = f"reduced the gradients of {unit}"
        rank, size, numel = cut.rank, self.group.size, cut.own.numel
        if size == 1:
            out.fill(cut.own, dtype, grads)
            return lambda: None
        outbox = (size - 1) * numel
        slot = self._next_slot(size * outbox * dtype.itemsize, action)
        fill_outbox(slot, grads, cut, dtype, rank * outbox)
        posted = self.channel.post(action)
        out.fill(cut.own, dtype, grads)
        slots = self._slots

        def finish() -> None:
            if slots.unfinished is finish:
                slots.unfinished = None
                self.channel.collect(posted)
                starts = (
                    peer * outbox + (rank - (rank > peer)) * numel for peer in range(size) if peer != rank
                )
                average_into(out.flat(dtype, numel), [slot.flat(dtype, numel, start) for start in starts])
            elif not posted.done:
                raise posted.error or RankError(f"This rank was interrupted after it {action}.")

        slots.unfinished = finish
        return finish

    def _next_slot(self, nbytes: int, action: str) -> Buffer:
        if self._epoch != self.channel.epoch:
            self._epoch = self.channel.epoch
            self._slots.reset()
        self.channel.note(action)  # comes before the round that a growing slot needs
        return self._slots.next(nbytes)

    def _share(self, cut: Cut, dtype: torch.dtype) -> tuple[torch.Tensor, Buffer]:
        """A new shared flat parameter: this rank's slice to write, and the whole to read."""
        region = self._segments.allocate(cut.whole.numel * dtype.itemsize)
        begin = cut.before.numel * dtype.itemsize
        # A storage of its own, or `torch.save` of a parameter would write every rank's slice.
        own = region.shared[begin : begin + cut.own.numel * dtype.itemsize]
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device="cpu").set_(own), _Guarded(region.guarded)
