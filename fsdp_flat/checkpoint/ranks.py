"""Which ranks hold a model, and how they share small objects."""

import io
import math
import pickle
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._comm import Group
from .._runtime.unit import Unit
from .._storage.flat_param import FlatParamHandle


def groups_of(owners: Iterable[Unit | FlatParamHandle]) -> list[Group]:
    """A value passed through these in turn reaches every rank that holds part of `owners`."""
    return list(dict.fromkeys(group for owner in owners for group in owner.topology.groups))


def is_first(groups: list[Group]) -> bool:
    """Whether this is the rank that `rank0_only` means."""
    return not any(group.rank for group in groups)


def spans_world(units: list[Unit]) -> bool:
    """False for a pipeline stage, say, whose checkpoint may be merged with other stages'."""
    world = dist.get_world_size() if dist.is_initialized() else 0  # groups made by hand need no world
    sizes = (math.prod(group.size for group in unit.topology.groups) for unit in units)
    return not units or world in sizes


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return _tensor, (None if value.is_meta else value.tolist(), tuple(value.shape), value.dtype)


def _tensor(values: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if values is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)


def pack(value: Any) -> bytes:
    """A small object as bytes that are equal if the objects are. Its tensors unpickle on the CPU."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.fast = True  # no memo, which would tell equal objects from identical ones
    pickler.dump(value)
    return stream.getvalue()


def from_first(groups: list[Group], action: str, value: Any) -> Any:
    """The first rank's small object."""
    packed = pack(value) if is_first(groups) else None
    for group in groups:
        packed = group.channel.agree(action, value=None if group.rank else packed).value_of(0)
    assert packed is not None
    return pickle.loads(packed)
