"""Memory that all ranks of one Linux host map.

A segment is an anonymous file (`memfd_create`), which the other ranks open through the first rank's
`/proc/PID/fd`. So only the same user can reach it, the size of `/dev/shm` does not matter, and the
kernel frees it with its last mapping, however the processes end.
"""

import collections
import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from ..._base.pages import anonymous_file, drop_private_pages, map_file
from ..control.channel import Channel
from ..control.group import Group
from ..pool import bytes_of

#: Small allocations share a segment of this size, so that mappings do not grow with each unit.
_SMALL_SEGMENT = 4 * 2**20
#: The kernel lets one process at a time write to a file, so this many ranks can fill reserved segments.
WRITERS = 2
_CACHE_LINE = 64


class PrivateMapping:
    """A whole segment. It shows what the ranks write there, but a write here goes to a private page."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self._refreshed_at = -1

    def refresh(self, generation: int) -> None:
        """Show the shared bytes everywhere, unless that was done in this generation."""
        if generation != self._refreshed_at:
            drop_private_pages(self.storage.data_ptr(), self.storage.nbytes())
            self._refreshed_at = generation


class Region(NamedTuple):
    """Bytes of a segment, which begin at `position` there."""

    shared: torch.UntypedStorage
    private: PrivateMapping
    #: The segment, if it is reserved. It closes with the reservation.
    file: BinaryIO | None = None
    position: int = 0

    def part(self, start: int, nbytes: int) -> "Region":
        return self._replace(shared=self.shared[start : start + nbytes], position=self.position + start)

    def copy_on_write(self) -> torch.UntypedStorage:
        """A new storage over these bytes of the private mapping."""
        return self.private.storage[self.position : self.position + self.shared.nbytes()]

    def write(self, start: int, tensor: torch.Tensor) -> None:
        """Copy to byte `start` through the file, where a fresh page need not be zeroed first."""
        assert self.file is not None
        rest, at = bytes_of(tensor.cpu().resolve_conj().resolve_neg().contiguous()), self.position + start
        while rest:
            written = os.pwrite(self.file.fileno(), rest, at)
            rest, at = rest[written:], at + written


def rounded(nbytes: int) -> int:
    return -(-nbytes // _CACHE_LINE) * _CACHE_LINE


class Segments:
    """Hands out zeroed regions. All ranks must make the same calls, and get the same bytes."""

    def __init__(self, channel: Channel, first: bool) -> None:
        self._channel, self._first = channel, first
        self._open: Region | None = None
        self._used, self._epoch = 0, channel.epoch
        self._reserved: dict[int, list[Region]] = collections.defaultdict(list)  # by size, the next one last

    def allocate(self, nbytes: int) -> Region:
        nbytes = rounded(nbytes)
        # Ranks that disagree on the offset would overwrite each other. In a reserved region that
        # harms nothing older, so the check can wait for the next round.
        if ready := self._reserved.get(nbytes):
            self._channel.note(f"allocated {nbytes} bytes of shared memory at {ready[-1].position}")
            return ready.pop()
        if self._epoch != self._channel.epoch:  # an exception may have left the ranks at different offsets
            self._open, self._used, self._epoch = None, 0, self._channel.epoch
        self._channel.agree(f"allocated {nbytes} bytes of shared memory at {self._used}")
        if self._open is None or self._used + nbytes > self._open.shared.nbytes():
            if nbytes >= _SMALL_SEGMENT:
                return self._create(nbytes)
            self._open, self._used = self._create(_SMALL_SEGMENT), 0
        self._used += nbytes
        return self._open.part(self._used - nbytes, nbytes)

    @contextlib.contextmanager
    def reserve(self, sizes: list[int]) -> Iterator[None]:
        """Serve these allocations from `WRITERS` regions in turn, each of which goes when its last has."""
        ends, places = [0] * WRITERS, []
        for nbytes in map(rounded, sizes):
            emptiest = ends.index(min(ends))
            places.append((emptiest, ends[emptiest], nbytes))
            ends[emptiest] += nbytes
        with contextlib.ExitStack() as files:
            small = sum(ends) < _SMALL_SEGMENT
            regions = [self.allocate(end) if small else self._create(end, files) for end in ends if end]
            files.callback(self._reserved.clear)
            for number, start, nbytes in reversed(places):
                self._reserved[nbytes].append(regions[number].part(start, nbytes))
            yield

    def check_room(self, largest: int, total: int) -> None:
        """Raise the same `OSError` on every rank if any could not map segments of these sizes."""
        failure = None
        try:  # nothing is touched, so this takes no memory
            with anonymous_file("fsdp_flat-trial", largest) as file:
                map_file(file, 2 * max(total, 1), copy_on_write=True)
        except OSError as error:
            failure = str(error)
        self._raise_if_any(failure, "looked for room in shared memory")

    def _create(self, nbytes: int, files: contextlib.ExitStack | None = None) -> Region:
        """Raises the same `OSError` on every rank if any of them cannot map the segment."""
        action = f"mapped {nbytes} bytes of shared memory"
        with contextlib.ExitStack() as cleanup:
            offer = failure = region = None
            try:
                if self._first:
                    name = f"fsdp_flat-{secrets.token_hex(8)}"
                    file = cleanup.enter_context(anonymous_file(name, nbytes))
                    offer = (f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
            except OSError as error:
                failure = str(error)
            offer = self._channel.agree(action, value=offer).value_of(0)
            try:
                if offer is not None:
                    file = (files or cleanup).enter_context(_open(*offer))
                    shared, private = (map_file(file, nbytes, copy_on_write=each) for each in (False, True))
                    region = Region(shared, PrivateMapping(private), file if files else None)
            except OSError as error:
                failure = str(error)
            self._raise_if_any(failure, action)
        assert region is not None
        return region

    def _raise_if_any(self, failure: str | None, action: str) -> None:
        for reason, ranks in self._channel.agree(action, value=failure).values.items():
            if reason is not None:
                raise OSError(
                    f"{self._channel.name_ranks(ranks)} cannot share memory: {reason} (`ulimit -f`, `-v`, "
                    "`-d` and `-l` limit shared memory, which transport='p2p' does without)"
                )


def _open(path: str, name: str) -> BinaryIO:
    if name not in os.readlink(path):  # in another PID namespace the path is some other process's
        raise OSError(f"{path} is not the first rank's segment")
    return Path(path).open("r+b", buffering=0)


def segments_for(group: Group, sizes: list[int]) -> Segments | str:
    """The group's shared memory, or why flat parameters of these bytes cannot lie in it.

    All ranks get the same answer.
    """
    if sys.platform != "linux" or not group.one_host:
        return "the ranks are not all on one Linux host"
    # Gradients need two slots, of up to a flat parameter for each rank.
    weights, slot = sum(sizes), group.size * max(sizes, default=0)
    segments = group.cache.get(Segments) or Segments(group.channel, group.rank == 0)
    try:
        segments.check_room(max(weights, slot, _SMALL_SEGMENT), weights + 2 * slot)
        if Segments not in group.cache:
            segments.allocate(1)  # shows whether the ranks can open each other's files
    except OSError as error:
        return str(error)
    return group.cache.setdefault(Segments, segments)
