"""Where each parameter lies in a flat parameter, and which part of it each rank holds."""

import bisect
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

ALIGNMENT_BYTES = 16  # what vectorised and tensor-core kernels need
Shape = tuple[int, ...]


class Piece(NamedTuple):
    """Elements `start` to `stop` of flattened parameter number `param`, at `offset` of a span."""

    param: int
    start: int
    stop: int
    offset: int
    shape: Shape
    whole: bool

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def of(self, full: torch.Tensor) -> torch.Tensor:
        """Cut this piece out of a tensor that has the parameter's shape."""
        if self.whole:
            return full
        full = full.contiguous()
        strides = (self.numel,) * (len(self.shape) - 1) + (1,)  # a part has one row
        return full.as_strided(self.shape, strides, full.storage_offset() + self.start)


@dataclass(frozen=True, eq=False)
class Span:
    """A range of a flat parameter: one piece, perhaps empty, for each parameter, and the padding."""

    numel: int
    pieces: tuple[Piece, ...]
    gaps: tuple[tuple[int, int], ...]

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each parameter's piece, as a view of a 1-D tensor that holds the span."""
        return [flat[p.offset : p.offset + p.numel].view(p.shape) for p in self.pieces]

    @functools.cached_property
    def filled(self) -> tuple[Piece, ...]:
        return tuple(piece for piece in self.pieces if piece.numel)


@dataclass(frozen=True)
class Layout:
    """Parameters end to end, each on a multiple of `alignment` elements, cut into equal shards."""

    shapes: tuple[Shape, ...]
    world_size: int
    alignment: int

    @classmethod
    def of(cls, shapes: Iterable[Sequence[int]], world_size: int, itemsize: int) -> "Layout":
        """The layout for parameters that are computed with `itemsize` bytes an element."""
        return _layout(tuple(map(tuple, shapes)), world_size, max(1, ALIGNMENT_BYTES // itemsize))

    @functools.cached_property
    def numels(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        offsets, end = [], 0
        for numel in self.numels:
            offsets.append(end)
            end += self._aligned(numel)
        return tuple(offsets)

    @functools.cached_property
    def shard_numel(self) -> int:
        used = max(1, self.offsets[-1] + self.numels[-1])
        return self._aligned(-(-used // self.world_size))

    @property
    def numel(self) -> int:
        return self.shard_numel * self.world_size

    @property
    def padding(self) -> int:
        return self.numel - sum(self.numels)

    def param_at(self, position: int) -> int:
        return bisect.bisect_right(self.offsets, position) - 1

    def parts(self, param: int) -> dict[int, range]:
        """The elements of one parameter that each rank holds. Ranks that hold none are left out."""
        begin, numel, size = self.offsets[param], self.numels[param], self.shard_numel
        ranks = range(begin // size, (begin + numel - 1) // size + 1) if numel else ()
        return {r: range(max(r * size - begin, 0), min((r + 1) * size - begin, numel)) for r in ranks}

    def shard(self, rank: int) -> Span:
        return self.span(rank * self.shard_numel, (rank + 1) * self.shard_numel)

    def span(self, begin: int, end: int) -> Span:
        pieces, gaps, covered = [], [], 0
        for param, (shape, numel, at) in enumerate(zip(self.shapes, self.numels, self.offsets, strict=True)):
            start, stop = (min(max(edge - at, 0), numel) for edge in (begin, end))
            offset = at + start - begin if stop > start else 0
            whole = stop - start == numel
            pieces.append(Piece(param, start, stop, offset, _piece_shape(shape, stop - start), whole))
            if stop > start:
                gaps.append((covered, offset))
                covered = offset + stop - start
        gaps.append((covered, end - begin))
        return Span(end - begin, tuple(pieces), tuple(gap for gap in gaps if gap[0] < gap[1]))

    def _aligned(self, numel: int) -> int:
        return -(-numel // self.alignment) * self.alignment


_layout = functools.cache(Layout)  # equal units work out their offsets once


def _piece_shape(shape: Shape, numel: int) -> Shape:
    """A piece keeps its parameter's `ndim`, by which recipes such as weight decay choose."""
    if numel == math.prod(shape):
        return shape
    return (1,) * (len(shape) - 1) + (numel,) if numel else (0, *shape[1:])


@dataclass(frozen=True, eq=False)
class Cut:
    """A layout as one rank sees it: its own shard, and what lies before and after that."""

    layout: Layout
    rank: int
    whole: Span
    before: Span
    own: Span
    after: Span


@functools.cache  # Equal units share one cut, and with it the views that buffers keep for it.
def cut_for(layout: Layout, rank: int) -> Cut:
    begin, end = rank * layout.shard_numel, (rank + 1) * layout.shard_numel
    ranges = (0, layout.numel), (0, begin), (begin, end), (end, layout.numel)
    return Cut(layout, rank, *(layout.span(*each) for each in ranges))
