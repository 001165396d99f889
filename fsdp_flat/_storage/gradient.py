"""A flat parameter's gradient, on its way from autograd's whole tensors to the optimizer's `.grad`."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from .._base import _torch, pages
from .._base.layout import Cut
from .._comm import CollectiveTransport, Transport
from .._comm.options import Options
from .._comm.pool import Buffer
from .._comm.streams import Event, Lane
from .._comm.topology import Topology
from .._params.accumulate_hooks import AccumulateHooks
from .unreduced import Unreduced, attach_grad

#: A smaller gradient shard keeps its memory, as making its views again would slow the host.
RELEASE_BYTES = 2**20
#: Fresh pages cost a CPU step some percent of its time, which only shards that add up to this are worth.
HOST_RELEASE_BYTES = 2**28


class Gradient:
    """One backward calls `add` and then `reduce` or `keep`, any number of times, and `publish` last.

    A set of `params` is an integer with a bit for each.
    """

    def __init__(self, cut: Cut, params: list[nn.Parameter], options: Options, topology: Topology) -> None:
        #: Takes over each reduction, to update the parameters as soon as it is done.
        self.after_reduce: Callable[[Iterator[None]], Iterator[None]] | None = None
        #: How many calls forward has made since `after_reduce` last reset this.
        self.calls = 0
        #: True while `FSDP_USE_FULL_PREC_IN_EVAL` has mixed precision turned off.
        self.full_precision = False
        #: False under `no_sync`.
        self.sync = True
        self.shards: Transport = topology.shards
        self.replicas: CollectiveTransport | None = topology.replicas
        #: The params that have had a gradient on this rank in this backward.
        self.used = 0
        #: Set or None on all ranks alike.
        self.unreduced: Unreduced | None = None
        self.hooks = AccumulateHooks(params)
        self._cut, self._params, self._options = cut, params, options
        self._pool, self._streams = self.shards.pool, self.shards.streams
        self._offloaded = options.cpu_offload.offload_params
        self._fresh: list[torch.Tensor | None] | None = None  # from autograd, one for each original
        self._reduced: Buffer | None = None  # lasts from step to step
        self.dtype = params[0].dtype  # of what `_reduced` holds
        self._began = False  # whether this backward has begun to write `_reduced`
        self._done: Event = None
        self._releases_memory = False
        # These get no `.grad`, as in FSDP1. The fused optimizers of other libraries mishandle empty tensors.
        pieces = cut.own.pieces if options.use_orig_params else ()
        self._empty = {piece.param for piece in pieces if not (piece.numel or piece.whole)}

    @property
    def nbytes(self) -> int:
        return self._cut.own.numel * self.dtype.itemsize

    @staticmethod
    def choose_releasing(gradients: Sequence["Gradient"]) -> None:
        """Decide which of a model's gradient shards give up their memory after `zero_grad`."""
        large = [each for each in gradients if each.nbytes >= RELEASE_BYTES]
        trained = sum(each.nbytes for each in large if each._params[0].requires_grad)
        worth_pages = pages.HAS_GLIBC and trained >= HOST_RELEASE_BYTES
        for each in large:
            each._releases_memory = not each._offloaded and (each._streams.caches_memory or worth_pages)

    def add(self, grads: Sequence[torch.Tensor | None]) -> None:
        """Take whole gradients from autograd, one or None for each original."""
        # As plain values: not sparse, and outside the graph that `create_graph` builds.
        grads = [
            g.detach().to_dense() if g is not None and (g.is_sparse or g.requires_grad) else g for g in grads
        ]
        if self._fresh is None:
            self._fresh = grads
            return
        dtype = self._reduce_dtype()
        for index, (old, new) in enumerate(zip(self._fresh, grads, strict=True)):
            if new is not None:
                self._fresh[index] = new if old is None else old.to(dtype) + new

    def keep(self) -> None:
        """Under `no_sync`: add to whole local gradients."""
        if self.unreduced is None:
            flat = torch.zeros(self._cut.whole.numel, dtype=self._reduce_dtype(), device=self._pool.device)
            self.unreduced = Unreduced(flat, self._cut, self._params, self._options.use_orig_params)
        grads, used = self._take_fresh()
        self.unreduced.add(grads, used)
        self.hooks.due |= used

    def reveal(self) -> None:
        """When backward ends, show what `keep` has held back as `.grad`."""
        if self.unreduced is not None:
            self.unreduced.put_on_params()

    def reduce(self, unit: str) -> Iterator[None]:
        """Average the gradients over all ranks. It yields wherever it has left work under way."""
        cut, pool, dtype = self._cut, self._pool, self._reduce_dtype()
        grads, used = self._take_fresh()
        if self.unreduced is not None and not self._began:
            self.unreduced.add(grads, used)
            grads, used = list(self.unreduced.views), sum(1 << index for index in self.unreduced.grads)
        self.used |= used
        adding = self._begin()
        assert self._reduced is not None
        direct = not adding and not self._offloaded and dtype == self.dtype
        out = self._reduced if direct else pool.take(cut.own.numel * dtype.itemsize)
        with _torch.profiler_label("reduce", unit):
            pending = self.shards.reduce_scatter(grads, cut, dtype, out, unit)
        del grads
        yield
        with _torch.profiler_label("wait", unit):
            done, lane = pending(), Lane.REDUCE
        mean = out.flat(dtype, cut.own.numel)
        if self.replicas is not None:
            pending = self.replicas.all_reduce(mean, done, unit)
            yield
            done, lane = pending(), Lane.REPLICATE
        if not direct:
            done = self._deposit(mean, adding, done, Lane.DOWNLOAD if self._offloaded else lane)
            pool.give(out, done)
        self._done = done

    def publish(self) -> list[nn.Parameter]:
        """Give a `.grad` to the params in `used`, which by now holds every rank's, and return them."""
        self.wait()
        if not self._began:
            return []
        self.unreduced = None
        used = [index for index in range(len(self._params)) if self.used >> index & 1]
        self.hooks.due |= self.used
        self.used, self._began = 0, False
        views = self._views()
        for index in used:
            param, view = self._params[index], views[index]
            grad = param.grad
            if index in self._empty:
                param.grad = None
            elif grad is None:
                attach_grad(param, view.detach())
            elif grad.data_ptr() != view.data_ptr():
                grad.add_(view)
        return [self._params[index] for index in used if index not in self._empty]

    def wait(self) -> None:
        """Let the optimizer, on the compute stream or on the host, read what was reduced."""
        if self._offloaded:
            self._streams.block(self._done)
        else:
            self._streams.wait(self._done)
        self._done = None

    def abandon(self) -> None:
        """After a failed backward, whose reductions under way are dropped."""
        self._fresh, self.used, self._began = None, 0, False
        self.hooks.release()
        self.reveal()
        if any(param.grad is not None for param in self._params):
            self.wait()  # a stream may still be adding to them, and the program is free to zero them next

    def free(self) -> None:
        """Let go of the memory that lasts from step to step. Any `.grad` keeps its values."""
        self._reduced = None

    def release_memory(self) -> None:
        """Before a forward: leave to its activations the memory of gradients that were set to None."""
        if (
            self._releases_memory
            and self._reduced is not None
            and not (self._began or self._reduced.outside_users())
        ):
            self.free()

    def in_one_piece(self) -> torch.Tensor | None:
        """The shard with zeros as padding, if each piece's `.grad` still lies where it was put."""
        own, size = self._cut.own, self.dtype.itemsize
        if self._reduced is None or not own.filled:
            return None
        start = self._reduced.memory.data_ptr()
        for piece in own.filled:
            grad = self._params[piece.param].grad
            if grad is None or grad.data_ptr() != start + piece.offset * size:
                return None
        if gaps := [self._reduced.flat(self.dtype, end - begin, begin) for begin, end in own.gaps]:
            torch._foreach_zero_(gaps)  # a hook, or scaling by NaN, may have written there
        return self._reduced.flat(self.dtype, own.numel)

    def is_unreduced(self, param: torch.Tensor) -> bool:
        with _torch.without_torch_function():
            grads = self.unreduced.grads.values() if self.unreduced else ()
            return any(param.grad is grad for grad in grads)

    def _reduce_dtype(self) -> torch.dtype:
        precision, dtype = self._options.mixed_precision, self._params[0].dtype
        if self.full_precision or not dtype.is_floating_point:
            return dtype
        return precision.reduce_dtype or precision.param_dtype or dtype

    def _take_fresh(self) -> tuple[list[torch.Tensor | None], int]:
        grads, self._fresh = self._fresh or [None] * len(self._cut.own.pieces), None
        used = sum([1 << index for index, grad in enumerate(grads) if grad is not None])
        if self._options.use_orig_params:
            return grads, used
        if used and self._params[0]._backward_hooks:
            grads = self._through_hooks(grads)
        return grads, min(used, 1)

    def _through_hooks(self, grads: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Give the flat parameter's hooks this rank's whole gradient, as one flat tensor."""
        span, dtype = self._cut.whole, self._reduce_dtype()
        buffer = Buffer.allocate(span.numel * dtype.itemsize, self._pool.device)
        buffer.fill(span, dtype, grads)
        flat = buffer.flat(dtype, span.numel)
        for hook in (self._params[0]._backward_hooks or {}).values():
            with _torch.with_torch_function():
                changed = hook(flat)
            flat = flat if changed is None else changed
        return list(span.views(flat))

    def _views(self) -> list[torch.Tensor]:
        assert self._reduced is not None
        if self._options.use_orig_params:
            return self._reduced.views(self._cut.own, self.dtype)
        return [self._reduced.flat(self.dtype, self._cut.own.numel)]

    def _begin(self) -> bool:
        """Get `_reduced` ready, and return whether it holds gradients that must be added to."""
        if self._began:
            return True
        self._began = True
        precision, dtype = self._options.mixed_precision, self._params[0].dtype
        if precision.keep_low_precision_grads and dtype.is_floating_point and not self.full_precision:
            dtype = precision.param_dtype or dtype
        if self._reduced is not None and dtype == self.dtype:
            users = self._reduced.outside_users()
            if not users:
                return False
            views, buffer_id = self._views(), self._reduced.id
            stale = [
                view
                for param, view in zip(self._params, views, strict=True)
                if (grad := param.grad) is None
                or (_torch.storage_id(grad), grad.data_ptr()) != (buffer_id, view.data_ptr())
            ]
            # Any other user is an old gradient that the program has kept, and must not see change.
            if users == len(views) - len(stale):
                if stale:
                    torch._foreach_zero_(stale)
                return True
        self._reduced, self.dtype = None, dtype  # the old memory goes first
        self._reduced = self._allocate(self.nbytes)
        return False

    def _allocate(self, nbytes: int) -> Buffer:
        # `after_reduce` frees each shard before the next is made, so the heap serves it without fresh pages.
        if self._releases_memory and not self._streams.caches_memory and self.after_reduce is None:
            return Buffer(pages.MAPPER.map(nbytes).untyped_storage())
        device = torch.device("cpu") if self._offloaded else self._pool.device
        return Buffer.allocate(nbytes, device, pinned=device != self._pool.device)

    def _deposit(self, mean: torch.Tensor, adding: bool, ready: Event, lane: Lane) -> Event:
        """Put the result of the last reduction into `_reduced`."""
        assert self._reduced is not None
        streams, target = self._streams, self._reduced.flat(self.dtype, len(mean))
        scratch = self._pool.take(target.nbytes, lane) if self._offloaded and adding else None
        with streams.on(lane):
            streams.wait(ready)
            if scratch is not None:  # added on the device, so that the host need not wait
                total = scratch.flat(self.dtype, len(mean)).copy_(target, non_blocking=True)
                target.copy_(total.add_(mean), non_blocking=True)
            elif adding:
                target.add_(mean)
            else:
                target.copy_(mean, non_blocking=True)
            done = streams.record()
        if scratch is not None:
            self._pool.give(scratch, done)
        return done
