"""`p2p`: sends and receives, straight between pooled buffers. The choice across CPU hosts."""

import torch

from ..._base.layout import Cut
from ..pool import Buffer
from ..streams import Event
from .transport import BATCH_BYTES, Pending, Tensors, Transport, fill_outbox, start_average
from .wires import Wires

_MOST_AHEAD = 4


class P2PTransport(Transport):
    name = "p2p"
    _in_flight = 0  # bytes of reductions

    @staticmethod
    def lookahead(nbytes: int) -> int:
        # A small unit computes for less time than a message takes to arrive.
        return max(1, min(_MOST_AHEAD, BATCH_BYTES // max(1, nbytes)))

    def has_room(self) -> bool:
        return self._in_flight < BATCH_BYTES

    def close(self, action: str, bits: int = 0, *, may_defer: bool = False) -> int:
        self._in_flight = 0
        return super().close(action, bits)

    def abandon(self, action: str) -> None:
        self._in_flight = 0
        super().abandon(action)

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        numel, peers, nbytes = cut.own.numel, self.group.size - 1, cut.own.numel * dtype.itemsize
        boxes = self.pool.take(2 * peers * nbytes)  # one to send to each peer, then one to receive from each
        fill_outbox(boxes, grads, cut, dtype)
        shards = boxes.chunks(nbytes, 2 * peers)
        pending = self._swap(shards[:peers], shards[peers:], f"reduced the gradients of {unit}")
        if not self.has_room():  # so those before were finished first
            self._in_flight = 0
        self._in_flight += peers * nbytes
        average = start_average(out, grads, cut, dtype, boxes, [at * numel for at in range(peers, 2 * peers)])

        def finish() -> None:
            pending()
            average()
            self.pool.give(boxes, None)

        return finish

    def _all_gather(self, buffer: Buffer, shard_bytes: int, after: Event, action: str) -> Pending:
        shards = buffer.chunks(shard_bytes, self.group.size)
        own = shards.pop(self.group.rank)
        return self._swap([own] * len(shards), shards, action)

    def _swap(self, sent: list[memoryview], received: list[memoryview], action: str) -> Pending:
        self.channel.check_ready()
        cache = self.group.cache
        if Wires not in cache or cache[Wires].epoch != self.channel.epoch:
            self.channel.note(action)  # comes before the rounds of connecting
            cache[Wires] = Wires(self.group)
        return cache[Wires].swap(sent, received, f"{action} ({len(sent[0])} bytes a rank)")
