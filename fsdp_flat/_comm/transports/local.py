"""The transport of a rank that holds whole flat parameters, so that nothing travels."""

import torch

from ..._base.layout import Cut
from ..pool import Buffer
from ..streams import Event, Lane
from .transport import Gather, Pending, Shard, Tensors, Transport


class LocalTransport(Transport):
    name = "local"

    def gather(self, shard: Shard, dtype: torch.dtype, unit: str) -> Gather:
        if shard.offloaded or dtype != shard.local.dtype:
            return super().gather(shard, dtype, unit)
        if dtype not in shard.resident:
            shard.resident[dtype] = Gather(Buffer(shard.local.untyped_storage()), dtype)
        return shard.resident[dtype]

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        out.fill(cut.own, dtype, grads)
        filled = self.streams.record()
        return lambda: filled

    def _all_gather(self, buffer: Buffer, shard_bytes: int, after: Event, action: str) -> Pending:
        copied = after or self.streams.record(Lane.GATHER)
        return lambda: copied
