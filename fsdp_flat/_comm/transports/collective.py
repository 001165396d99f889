"""`collective`: the process group's own collectives. The choice for NCCL."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._base import _torch
from ..._base.layout import Cut
from ..control.group import Group
from ..pool import Buffer, Pool
from ..streams import Event, Lane
from .transport import Pending, Tensors, Transport, average_into


class CollectiveTransport(Transport):
    name = "collective"

    def __init__(self, group: Group, pool: Pool) -> None:
        super().__init__(group, pool)
        self._on_host = group.runs_on_host(self.device)

    def reduce_scatter(self, grads: Tensors, cut: Cut, dtype: torch.dtype, out: Buffer, unit: str) -> Pending:
        # Copied on the compute stream, so that autograd's tensors are never used on another.
        staging = self.pool.take(cut.whole.numel * dtype.itemsize)
        staging.fill(cut.whole, dtype, grads)
        whole, mean = staging.flat(dtype, cut.whole.numel), out.flat(dtype, cut.own.numel)
        pending = self._reduce(whole, mean, f"reduced the gradients of {unit}")

        def finish() -> Event:
            done = pending()
            self.pool.give(staging, done)
            return done

        return finish

    def all_reduce(self, tensor: torch.Tensor, after: Event, unit: str) -> Pending:
        """Start to average a shard of gradients, in place, once `after` has passed."""
        action = f"averaged the gradients of {unit}"
        if not self._on_host:
            return self._launch(Lane.REPLICATE, after, action, dist.all_reduce, tensor, op=dist.ReduceOp.AVG)
        with self.streams.on(Lane.REPLICATE):
            self.streams.wait(after)
            tensor.div_(self.group.size)  # first, as a sum could overflow
        return self._launch(Lane.REPLICATE, None, action, dist.all_reduce, tensor)

    def _reduce(self, whole: torch.Tensor, mean: torch.Tensor, action: str) -> Pending:
        if not self._on_host:
            staged = self.streams.record()
            average = dist.ReduceOp.AVG if self.group.size > 1 else dist.ReduceOp.SUM  # NCCL's AVG needs two
            return self._launch(Lane.REDUCE, staged, action, _torch.reduce_scatter, mean, whole, op=average)
        # Gloo's reduce-scatter is an all-reduce of a copy. Swapping shards moves half as much.
        inbox = self.pool.take(whole.nbytes)
        received = inbox.flat(whole.dtype, whole.numel())
        pending = self._launch(
            Lane.REDUCE, self.streams.record(), action, dist.all_to_all_single, received, whole
        )

        def finish() -> Event:
            pending()
            with self.streams.on(Lane.REDUCE):
                shards = [
                    inbox.flat(mean.dtype, len(mean), rank * len(mean)) for rank in range(self.group.size)
                ]
                average_into(mean.copy_(shards[0]), shards[1:])
                done = self.streams.record()
            self.pool.give(inbox, done)
            return done

        return finish

    def _all_gather(self, buffer: Buffer, shard_bytes: int, after: Event, action: str) -> Pending:
        whole = buffer.flat(torch.uint8, shard_bytes * self.group.size)
        own = buffer.flat(torch.uint8, shard_bytes, shard_bytes * self.group.rank)
        return self._launch(Lane.GATHER, after, action, _torch.all_gather, whole, own)

    def _launch(
        self,
        lane: Lane,
        after: Event,
        action: str,
        collective: Callable[..., Any],
        *tensors: torch.Tensor,
        **options: Any,
    ) -> Pending:
        def call() -> Any:
            with self.streams.on(lane):
                # Without `async_op`, NCCL enqueues on the current stream and the host goes on.
                return collective(*tensors, group=self.group.process_group, async_op=self._on_host, **options)

        self.streams.wait(after, lane)
        if not self._on_host:
            self.group.launch_ahead(action, call, self.device, collective.__name__, *tensors)
            enqueued = self.streams.record(lane)
            return lambda: enqueued
        # Gloo aborts the process when collectives do not match.
        work = self.group.launch_together(action, call, self.device)

        def finish() -> Event:
            with self.streams.on(lane):
                self.group.finish(work, action)
            return self.streams.record(lane)

        return finish


class _HostGradient(torch.Tensor):
    """torch's low-precision hooks call `record_stream`, which a tensor on the CPU refuses."""

    def record_stream(self, stream: Any) -> None:
        pass


class HookTransport(CollectiveTransport):
    """Reduces with a user's communication hook, which also does the averaging."""

    def __init__(
        self, group: Group, pool: Pool, hook: Callable[..., Any], state: object, sharded: bool
    ) -> None:
        super().__init__(group, pool)
        self._hook, self._state, self._sharded = hook, state, sharded

    def _reduce(self, whole: torch.Tensor, mean: torch.Tensor, action: str) -> Pending:
        called = False

        def call_hook(**_: Any) -> None:
            nonlocal called
            if called:  # and cut short, perhaps after it had changed the gradient
                return
            called = True
            # Aliases, because torch's low-precision hooks assign to `.data`.
            kind = _HostGradient if whole.is_cpu else torch.Tensor
            grad, output = whole.detach().as_subclass(kind), mean.detach().as_subclass(kind)
            with _torch.with_torch_function():
                self._hook(self._state, *((grad, output) if self._sharded else (grad,)))
            mean.copy_(output if self._sharded else grad)

        self._launch(Lane.REDUCE, self.streams.record(), action, call_hook)
        done = self.streams.record(Lane.REDUCE)
        return lambda: done
