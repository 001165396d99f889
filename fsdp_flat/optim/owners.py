"""Which rank updates each parameter, and how the pieces of those that straddle ranks reach it."""

import collections
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._comm import Group
from .._storage.flat_param import FlatParamHandle, handle_of
from .._storage.tensor_parallel import blocks_of

#: A rank of a group, and a tensor that goes to it or comes from it.
_Parcel = tuple[int, torch.Tensor]


@dataclass(eq=False)
class Assignment:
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


class Owners:
    """Gives out owners. It depends on layouts and order alone, so all ranks reach the same result."""

    def __init__(self) -> None:
        self._loads: dict[Group, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    def assign(self, params: Iterable[torch.Tensor]) -> list[Assignment]:
        assignments = [_locate(param) for param in params]
        # Equal units straddle alike, so the largest piece would pick the same few ranks for them all.
        for assignment in sorted(assignments, key=lambda each: each.straddles):
            if assignment.handle is not None and assignment.parts:
                load, parts = self._loads[assignment.handle.transport.group], assignment.parts
                assignment.owner = min((load[rank] - len(part), rank) for rank, part in parts.items())[1]
                load[assignment.owner] += sum(map(len, parts.values()))
        return assignments


def _locate(param: torch.Tensor) -> Assignment:
    handle = handle_of(param)
    if handle is None:
        return Assignment(param, None, "", tuple(param.shape), {}, 0, 0)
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
    return Assignment(
        param, handle, handle.names[index], layout.shapes[index], layout.parts(index), handle.cut.rank, 0
    )


def collect(pieces: dict[Assignment, torch.Tensor], action: str) -> dict[Assignment, torch.Tensor]:
    """Whole tensors for what this rank owns, from tensors cut like the parameters. All ranks must call it.

    One that lies whole on this rank is returned as it is.
    """
    wholes = {
        assignment: piece.new_empty(assignment.shape) if assignment.straddles else piece
        for assignment, piece in pieces.items()
        if assignment.mine
    }
    _move(pieces, wholes, action, to_owner=True)
    return wholes


def spread(
    wholes: dict[Assignment, torch.Tensor], pieces: dict[Assignment, torch.Tensor], action: str
) -> None:
    """Write the owners' whole tensors into every rank's pieces. All ranks must call it."""
    for assignment, whole in wholes.items():
        if not assignment.straddles and whole.data_ptr() != pieces[assignment].data_ptr():
            pieces[assignment].copy_(whole)
    _move(
        pieces,
        {assignment: whole.contiguous() for assignment, whole in wholes.items()},
        action,
        to_owner=False,
    )


def _move(
    pieces: dict[Assignment, torch.Tensor],
    wholes: dict[Assignment, torch.Tensor],
    action: str,
    to_owner: bool,
) -> None:
    batches = collections.defaultdict(list)
    for assignment, piece in pieces.items():
        if assignment.handle is not None and assignment.straddles:
            batches[assignment.handle.transport.group, assignment.handle.topology.device, piece.dtype].append(
                assignment
            )
    for (group, device, dtype), assignments in batches.items():
        held: list[_Parcel] = []  # this rank's pieces of what others own
        owned: list[_Parcel] = []  # the others' parts of what this rank owns
        for assignment in assignments:
            piece = pieces[assignment]
            if assignment.mine:
                for rank, part in assignment.parts.items():
                    span = wholes[assignment].view(-1)[part.start : part.stop]
                    if rank != assignment.rank:
                        owned.append((rank, span))
                    elif to_owner:
                        span.copy_(piece.reshape(-1))
                    else:
                        piece.copy_(span.view(piece.shape))
            elif assignment.rank in assignment.parts:
                held.append((assignment.owner, piece))
        # Ranks whose optimizers differ in parameters, order or gradients must not swap data.
        digest = zlib.crc32(
            repr(
                [(assignment.name, assignment.shape, assignment.owner) for assignment in assignments]
            ).encode()
        )
        said = f"{action} of {len(assignments)} {dtype} parameters that straddle ranks (checksum {digest:x})"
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
