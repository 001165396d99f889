"""Which rank updates each parameter, and how the pieces of those that straddle ranks reach it."""

import collections
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._base.layout import Layout
from .._comm import Group
from .._storage.flat_param import FlatParamHandle, handle_of
from .._storage.tensor_parallel import blocks_of

#: A rank of a group, and a tensor that goes to it or comes from it.
_Parcel = tuple[int, torch.Tensor]


@dataclass(eq=False)
class Seat:
    """A parameter, where its pieces lie, and the rank that updates it."""

    param: torch.Tensor
    #: None if the parameter is not sharded. Every rank then updates its own copy.
    handle: FlatParamHandle | None
    name: str
    shape: tuple[int, ...]
    #: For each rank that holds a piece, its elements of the flattened parameter.
    parts: dict[int, range]
    rank: int
    owner: int

    @property
    def mine(self) -> bool:
        return self.owner == self.rank

    @property
    def straddles(self) -> bool:
        return len(self.parts) > 1


def parts_of(layout: Layout, index: int) -> dict[int, range]:
    """The elements of one parameter that each rank holds. Ranks that hold none are left out."""
    begin, numel, size = layout.offsets[index], layout.numels[index], layout.shard_numel
    ranks = range(begin // size, (begin + numel - 1) // size + 1) if numel else ()
    return {rank: range(max(rank * size - begin, 0), min((rank + 1) * size - begin, numel)) for rank in ranks}


class Seating:
    """Gives out owners. It depends on layouts and order alone, so all ranks reach the same result."""

    def __init__(self) -> None:
        self._loads: dict[Group, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    def seat(self, params: Iterable[torch.Tensor]) -> list[Seat]:
        seats = [_locate(param) for param in params]
        # Equal units straddle alike, so the largest piece would pick the same few ranks for them all.
        for seat in sorted(seats, key=lambda each: each.straddles):
            if seat.handle is not None and seat.parts:
                load, parts = self._loads[seat.handle.transport.group], seat.parts
                seat.owner = min((load[rank] - len(part), rank) for rank, part in parts.items())[1]
                load[seat.owner] += sum(map(len, parts.values()))
        return seats


def _locate(param: torch.Tensor) -> Seat:
    handle = handle_of(param)
    if handle is None:
        return Seat(param, None, "", tuple(param.shape), {}, 0, 0)
    if not handle.use_orig_params:
        raise ValueError(
            f"An optimizer of whole tensors needs the model's own parameters, but {handle.label} shows only "
            "flat ones. Wrap the model with use_orig_params=True."
        )
    index, layout = handle.index_of(param), handle.layout
    if blocks_of(handle):
        raise ValueError(
            f"`{handle.names[index]}` is split among tensor-parallel ranks, so no rank can have it whole. "
            "Give it to an elementwise optimizer such as AdamW."
        )
    return Seat(
        param, handle, handle.names[index], layout.shapes[index], parts_of(layout, index), handle.cut.rank, 0
    )


def collect(pieces: dict[Seat, torch.Tensor], action: str) -> dict[Seat, torch.Tensor]:
    """Whole tensors for this rank's seats, from tensors cut like the parameters. All ranks must call it.

    One that lies whole on this rank is returned as it is.
    """
    wholes = {
        seat: piece.new_empty(seat.shape) if seat.straddles else piece
        for seat, piece in pieces.items()
        if seat.mine
    }
    _move(pieces, wholes, action, to_owner=True)
    return wholes


def spread(wholes: dict[Seat, torch.Tensor], pieces: dict[Seat, torch.Tensor], action: str) -> None:
    """Write the owners' whole tensors into every rank's pieces. All ranks must call it."""
    for seat, whole in wholes.items():
        if not seat.straddles and whole.data_ptr() != pieces[seat].data_ptr():
            pieces[seat].copy_(whole)
    _move(pieces, {seat: whole.contiguous() for seat, whole in wholes.items()}, action, to_owner=False)


def _move(
    pieces: dict[Seat, torch.Tensor], wholes: dict[Seat, torch.Tensor], action: str, to_owner: bool
) -> None:
    batches = collections.defaultdict(list)
    for seat, piece in pieces.items():
        if seat.handle is not None and seat.straddles:
            batches[seat.handle.transport.group, seat.handle.topology.device, piece.dtype].append(seat)
    for (group, device, dtype), seats in batches.items():
        held: list[_Parcel] = []  # this rank's pieces of what others own
        owned: list[_Parcel] = []  # the others' parts of what this rank owns
        for seat in seats:
            piece = pieces[seat]
            if seat.mine:
                for rank, part in seat.parts.items():
                    span = wholes[seat].view(-1)[part.start : part.stop]
                    if rank != seat.rank:
                        owned.append((rank, span))
                    elif to_owner:
                        span.copy_(piece.reshape(-1))
                    else:
                        piece.copy_(span.view(piece.shape))
            elif seat.rank in seat.parts:
                held.append((seat.owner, piece))
        # Ranks whose optimizers differ in parameters, order or gradients must not swap data.
        digest = zlib.crc32(repr([(seat.name, seat.shape, seat.owner) for seat in seats]).encode())
        said = f"{action} of {len(seats)} {dtype} parameters that straddle ranks (checksum {digest:x})"
        _swap(group, said, device, dtype, *((held, owned) if to_owner else (owned, held)))


def _swap(
    group: Group,
    action: str,
    device: torch.device,
    dtype: torch.dtype,
    sent: list[_Parcel],
    received: list[_Parcel],
) -> None:
    def lay_out(
        parcels: list[_Parcel],
    ) -> tuple[torch.Tensor, list[int], list[tuple[torch.Tensor, torch.Tensor]]]:
        """One buffer, each rank's bytes of it, and each tensor with its place in it."""
        sizes = [0] * group.size
        for rank, tensor in parcels:
            sizes[rank] += tensor.nbytes
        tensors = [tensor for _, tensor in sorted(parcels, key=lambda parcel: parcel[0])]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        places = buffer.view(dtype).split([tensor.numel() for tensor in tensors]) if tensors else ()
        return buffer, sizes, [(t, place.view(t.shape)) for t, place in zip(tensors, places, strict=True)]

    outbox, outbox_sizes, packed = lay_out(sent)
    inbox, inbox_sizes, unpacked = lay_out(received)
    for tensor, place in packed:
        place.copy_(tensor)
    group.run(
        action,
        dist.all_to_all_single,
        inbox,
        outbox,
        output_split_sizes=inbox_sizes,
        input_split_sizes=outbox_sizes,
    )
    for tensor, place in unpacked:
        tensor.copy_(place)
