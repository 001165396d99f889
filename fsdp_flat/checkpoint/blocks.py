"""The function that older files name for a tensor-parallel piece. It must stay at this path."""

from collections.abc import Sequence

import torch

from .piece_tensor import PieceTensor


def _restored(piece: PieceTensor, shape: Sequence[int], corner: Sequence[int]) -> PieceTensor:
    return PieceTensor(piece.local, shape, piece.start, block=(tuple(corner), tuple(piece.shape)))


torch.serialization.add_safe_globals([_restored])
