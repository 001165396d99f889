"""Buffers for gathered parameters and gradients, and the one rule for reusing them.

A buffer is lent again only after its last reader. A reader on another stream is covered by the
buffer's release event. A tensor that still points into the buffer, such as a view of a weight that
a forward returned, is found by the storage's use count: the pool then leaves the memory to it.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence

import torch

from .._base import _torch
from .._base.layout import Span
from .streams import Event, Lane, Streams, streams_for


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which it keeps alive."""
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["storage"] = tensor.untyped_storage()
    return memoryview(array).cast("B")


class Buffer:
    """Bytes, and lasting views of them, so that a steady step builds none."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.nbytes = storage.nbytes()
        self.released: Event = None
        self._storage = storage
        #: The storage that owns the bytes.
        self.owner = storage
        with _torch.inference_mode(False):
            self.memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.id = _torch.storage_id(self.memory)
        self._kept: dict[Hashable, list[torch.Tensor]] = {}
        self._address = storage.data_ptr()
        self._own_users = _torch.storage_users(storage)

    @classmethod
    def allocate(cls, nbytes: int, device: torch.device, pinned: bool = False) -> "Buffer":
        owner = torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned).untyped_storage()
        return cls(owner) if pinned else cls.over(owner)

    @classmethod
    def over(cls, owner: torch.UntypedStorage) -> "Buffer":
        """Through a storage of its own. Sharing a CPU tensor with a process moves that, and not the bytes."""
        buffer = cls(owner[:] if owner.device.type == "cpu" else owner)
        buffer.owner = owner
        return buffer

    def outside_users(self) -> int:
        """How many tensors point into this buffer, apart from those that it keeps.

        Another process counts as one. Sharing a tensor with it has moved the storage to other memory.
        """
        users = _torch.storage_users(self._storage) - self._own_users
        return users or int(self._storage.data_ptr() != self._address)

    def keep(self, key: Hashable, make: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
        """Remember the new views that `make` returns."""
        if key not in self._kept:
            with _torch.inference_mode(False):
                self._kept[key] = make()
            self._own_users += len(self._kept[key])
        return self._kept[key]

    def typed(self, dtype: torch.dtype) -> torch.Tensor:
        usable = self.nbytes - self.nbytes % dtype.itemsize
        return self.keep(dtype, lambda: [self.memory[:usable].view(dtype).detach()])[0]

    def flat(self, dtype: torch.dtype, numel: int, start: int = 0) -> torch.Tensor:
        key = (dtype, numel, start)
        kept = self._kept.get(key) or self.keep(key, lambda: [self.typed(dtype)[start : start + numel]])
        return kept[0]

    def views(self, span: Span, dtype: torch.dtype, start: int = 0) -> list[torch.Tensor]:
        """Each parameter's piece of `span`, which begins at element `start` here."""
        key = (span, dtype, start)
        return self._kept.get(key) or self.keep(key, lambda: span.views(self.typed(dtype)[start:]))

    def chunks(self, nbytes: int, count: int) -> list[memoryview]:
        """Consecutive ranges of a CPU buffer, for a socket. They keep the memory alive."""
        return [self._bytes[index * nbytes : (index + 1) * nbytes] for index in range(count)]

    @functools.cached_property
    def _bytes(self) -> memoryview:
        return bytes_of(self.memory)

    def fill(
        self,
        span: Span,
        dtype: torch.dtype,
        tensors: Sequence[torch.Tensor | None],
        start: int = 0,
        *,
        already_cut: bool = False,
    ) -> None:
        """Write `span` from one tensor for each parameter, casting. None and padding become zeros."""
        views = self.views(span, dtype, start)
        targets, sources = [], []
        blanks = [self.flat(dtype, end - begin, start + begin) for begin, end in span.gaps]
        for piece in span.filled:
            tensor = tensors[piece.param]
            if tensor is None:
                blanks.append(views[piece.param])
            else:
                targets.append(views[piece.param])
                sources.append(tensor if piece.whole or already_cut else piece.of(tensor))
        if targets:
            torch._foreach_copy_(targets, sources)
        if blanks:
            torch._foreach_zero_(blanks)


class Pool:
    """The idle buffers of one device. Call it on the compute stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams: Streams = streams_for(device)
        self._idle: list[Buffer] = []  # longest idle first

    def take(self, nbytes: int, lane: Lane | None = None) -> Buffer:
        """Lend a buffer of at least `nbytes`, which `lane` (or the compute stream) may write."""
        fits = [buffer for buffer in self._idle if nbytes <= buffer.nbytes <= 2 * nbytes]
        if fits:
            buffer = min(fits, key=lambda each: each.nbytes)
            self._idle.remove(buffer)
        else:
            # The new buffer can stand in for one that is a little smaller.
            self._free([each for each in self._idle if nbytes <= 2 * each.nbytes < 2 * nbytes][:1])
            buffer = Buffer.allocate(nbytes, self.device)
            # The allocator may hand out memory that the compute stream has yet to finish with.
            buffer.released = self.streams.record()
        self.streams.wait(buffer.released, lane)
        return buffer

    def give(self, buffer: Buffer, last_use: Event) -> None:
        buffer.released = last_use
        if buffer.outside_users():
            self._free([buffer])
        else:
            self._idle.append(buffer)

    def clear(self) -> None:
        self._free(list(self._idle))

    def _free(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            # The allocator will reuse the memory on the compute stream, and knows of no other.
            self.streams.wait(buffer.released)
        self._idle = [each for each in self._idle if each not in buffers]


_POOLS: "weakref.WeakValueDictionary[torch.device, Pool]" = weakref.WeakValueDictionary()


def pool_for(device: torch.device) -> Pool:
    """The device's pool, which lives as long as a model uses it."""
    return _POOLS.get(device) or _POOLS.setdefault(device, Pool(device))
