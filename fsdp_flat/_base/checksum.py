"""One number for the values of many parameters, by which ranks find out whether they start alike."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROW_BYTES = 2048
_BATCH_BYTES = 2**19  # summed at a time, to bound the memory for running sums


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    return hash(tuple(int(each) for part in _fletcher(tensors) for each in part))


def sums(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The numbers behind `checksum`, left on the tensors' device. They must have elements."""
    return torch.stack([each for part in _fletcher(tensors) for each in part])


def _fletcher(tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Fletcher's sums of the bit patterns, which cost far less than sending or keeping the values.

    A plain sum would not tell one rank's random permutation from another's.
    """
    found = []
    for batch in _batches(part for tensor in tensors for part in _summarized(tensor)):
        words = _words(torch.cat(batch) if len(batch) > 1 else batch[0].contiguous())
        for part in words.split(_BATCH_BYTES // 8):
            running = part.cumsum(0)
            found.append((running[-1].clone(), running.sum()))
    return found


def _summarized(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Large weights that differ do so in the sums of their rows, which take one quick pass."""
    flat = torch.Tensor.detach(tensor).resolve_conj().ravel()
    if flat.nbytes <= 16 * _ROW_BYTES or not flat.is_floating_point():
        return (flat,)
    whole_rows = flat.numel() - flat.numel() % (_ROW_BYTES // flat.itemsize)
    rows, rest = (flat, ()) if whole_rows == flat.numel() else (flat[:whole_rows], (flat[whole_rows:],))
    # A weight of a memory-mapped file may lie at any offset, and a wider view needs an aligned one.
    rows = rows.clone() if rows.storage_offset() * flat.itemsize % 8 else rows
    return rows.view(torch.int64).view(-1, _ROW_BYTES // 8).sum(1), *rest


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Small tensors of one dtype and device together, as a call for each would cost more than a copy."""
    waiting: dict[Any, list[torch.Tensor]] = {}
    sizes: dict[Any, int] = collections.Counter()
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if kind in waiting and sizes[kind] + tensor.nbytes > _BATCH_BYTES:
            yield waiting.pop(kind)
            sizes[kind] = 0
        if tensor.nbytes:
            waiting.setdefault(kind, []).append(tensor)
            sizes[kind] += tensor.nbytes
    yield from waiting.values()


def _words(flat: torch.Tensor) -> torch.Tensor:
    data = flat.view(torch.uint8)
    return data.view(_INTEGER_OF_SIZE[math.gcd(8, len(data), int(data.storage_offset()))])
