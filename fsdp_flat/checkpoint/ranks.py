"""How the ranks that hold a model fail together, and share small objects."""

import builtins
import contextlib
import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..comm import Group
from ..errors import RankError
from ..flat_param import FlatParamHandle
from ..unit import Unit

#: Tensors below this size share a broadcast.
_BUCKET_BYTES = 1 << 20


def groups_of(owners: Iterable[Unit | FlatParamHandle]) -> list[Group]:
    """A value passed through these in turn reaches every rank that holds part of `owners`."""
    return list(dict.fromkeys(group for owner in owners for group in owner.topology.groups))


def is_first(groups: list[Group]) -> bool:
    """Whether this is the rank that `rank0_only` means."""
    return not any(group.rank for group in groups)


def spans_world(units: list[Unit]) -> bool:
    """False for a pipeline stage, say, whose checkpoint may be merged with other stages'."""
    return not units or any(
        math.prod(group.size for group in unit.topology.groups) == dist.get_world_size() for unit in units
    )


@contextlib.contextmanager
def together(groups: list[Group], action: str) -> Iterator[None]:
    """If the body raises on any rank, raise on all. It is a barrier, too."""
    error: Exception | None = None
    try:
        yield
    except RankError:
        raise
    except Exception as caught:
        error = caught
    problem = None if error is None else (dist.get_rank(), type(error).__name__, str(error))
    for group in groups:
        problem = min(filter(None, group.channel.agree(action, value=problem).values), default=None)
    if error is not None:
        raise error
    if problem is not None:
        rank, kind, message = problem
        raise getattr(builtins, kind, RuntimeError)(f"On rank {rank}: {message}")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.is_meta:
            return _described, (tuple(value.shape), value.dtype)
        return _listed, (value.tolist(), tuple(value.shape), value.dtype)


def _described(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _listed(values: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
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


def broadcast(
    groups: list[Group],
    action: str,
    tensors: dict[Any, torch.Tensor],
    keep: Callable[[Any, torch.Tensor], torch.Tensor],
) -> dict[Any, torch.Tensor]:
    """What `keep(key, tensor)` makes of each of the first rank's tensors, which come a few at a time."""
    first, device = is_first(groups), groups[0].device if groups else torch.device("cpu")
    forms = from_first(groups, action, {key: (tuple(t.shape), t.dtype) for key, t in tensors.items()})
    buckets: list[dict[Any, int]] = []
    for key, (shape, dtype) in forms.items():
        numel = torch.Size(shape).numel()
        last = buckets[-1] if buckets else {}
        fits = (sum(last.values()) + numel) * dtype.itemsize <= _BUCKET_BYTES
        if last and fits and forms[next(iter(last))][1] == dtype:
            last[key] = numel
        else:
            buckets.append({key: numel})
    kept = {}
    for bucket in buckets:
        if first:
            flat = torch.cat([tensors[key].detach().reshape(-1).to(device) for key in bucket])
        else:
            flat = torch.empty(sum(bucket.values()), dtype=forms[next(iter(bucket))][1], device=device)
        for group in groups:
            group.broadcast(action, flat, group.device)
        for key, part in zip(bucket, flat.split(list(bucket.values())), strict=True):
            kept[key] = keep(key, part.view(forms[key][0]))
        del flat, part
    return kept
