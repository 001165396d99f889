"""`p2p`: gloo's sends and receives, straight between pooled buffers. The choice across CPU hosts."""

import zlib
from typing import Any

import torch

from ..errors import RankError
from ..layout import Cut
from ..pool import Buffer, Pool
from ..streams import Event
from .group import Group
from .transport import Pending, Tensors, Transport, average_into, fill_outbox

# Transfers that no peer will answer. Gloo cannot cancel them, so their memory has to stay.
_UNANSWERED: list[Any] = []


class P2PTransport(Transport):
    name = "p2p"

    def __init__(self, group: Group, pool: Pool) -> None:
        super().__init__(group, pool)
        self._peers = [rank for rank in range(group.size) if rank != group.rank]

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        numel, peers = cut.own.numel, len(self._peers)
        boxes = self.pool.take(2 * peers * numel * dtype.itemsize)
        shards = [boxes.flat(dtype, numel, index * numel) for index in range(2 * peers)]
        fill_outbox(boxes, grads, cut, dtype)
        pending = self._swap(shards[:peers], shards[peers:], f"reduced the gradients of {unit}")
        out.fill(cut.own, dtype, grads)

        def finish() -> None:
            pending()
            average_into(out.flat(dtype, numel), shards[peers:])
            self.pool.give(boxes, None)

        return finish

    def _all_gather(self, buffer: Buffer, shard_bytes: int, after: Event, action: str) -> Pending:
        shards = [
            buffer.flat(torch.uint8, shard_bytes, rank * shard_bytes) for rank in range(self.group.size)
        ]
        own = shards.pop(self.group.rank)
        return self._swap([own] * len(shards), shards, action)

    def _swap(self, sent: list[torch.Tensor], received: list[torch.Tensor], action: str) -> Pending:
        """Send one tensor to each peer and receive one from each."""
        channel = self.channel
        backend: Any = self.group.process_group
        # Ranks that are out of step use different tags, so they never get each other's data.
        sizes = [tensor.nbytes for tensor in received[:1]]
        tag = zlib.crc32(f"{channel.epoch} {channel.count} {sizes} {action}".encode()) >> 1
        try:
            works = [
                backend.recv([tensor], peer, tag) for peer, tensor in zip(self._peers, received, strict=True)
            ]
            works += [
                backend.send([tensor], peer, tag) for peer, tensor in zip(self._peers, sent, strict=True)
            ]
        except RuntimeError as error:
            self.group.blame(error, action)
        # Posted last: once the round is in, all transfers have begun, and only a death can stop them.
        posted = channel.post(action)

        def finish() -> None:
            try:
                channel.collect(posted)
                while works:
                    works.pop().wait()
            except RankError:
                _UNANSWERED.extend(works)
                raise
            except RuntimeError as error:
                self.group.blame(error, action)

        return finish
