"""Gives each rank its pieces of whole state that only the first rank has. All ranks must make each call."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..comm import Group
from ..outcomes import together
from .blocks import whole_shape
from .names import Names, Place, uncompiled
from .optimizer import State
from .optimizer_loading import check_structure
from .ranks import from_first, groups_of, is_first, pack
from .values import as_owned_value, as_value, take_piece

#: Tensors below this size share a broadcast.
_BUCKET_BYTES = 1 << 20


def model_state(names: Names, state: Mapping[str, Any]) -> dict[str, Any]:
    groups, action = groups_of(names.units), "scattered a state dict"
    tensors, outline = {}, None
    with together(groups, action):
        if is_first(groups):
            tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
            outline = {**state, **dict.fromkeys(tensors)}, getattr(state, "_metadata", {})
            _check_sendable(outline, tensors)
    plain, metadata = from_first(groups, action, outline)
    result: Any = collections.OrderedDict(plain)
    result._metadata = metadata
    for key, whole in _broadcast(groups, action, tensors):
        result[key] = _kept(names.place(uncompiled(key)), whole)
    return result


def optimizer_state(names: Names, saved: Any) -> State:
    groups, action = groups_of(names.units), "scattered optimizer state"
    tensors: dict[Any, torch.Tensor] = {}
    outline = None
    with together(groups, action):
        if is_first(groups):
            check_structure(saved)
            outline = {"state": dict(saved["state"]), "param_groups": saved["param_groups"]}
            for name, state in saved["state"].items():
                if isinstance(state, Mapping):
                    large = {k: v for k, v in state.items() if isinstance(v, torch.Tensor) and v.dim()}
                    outline["state"][name] = {**state, **dict.fromkeys(large)}
                    tensors |= {(name, key): value for key, value in large.items() if names.canonical(name)}
            _check_sendable(outline, tensors)
    result = from_first(groups, action, outline)
    for (name, key), whole in _broadcast(groups, action, tensors):
        result["state"][name][key] = _kept(names.place(names.canonical(name) or ""), whole)
    return result


def _check_sendable(outline: Any, tensors: dict[Any, torch.Tensor]) -> None:
    """Fail now, and so on all ranks, rather than halfway through sending."""
    pack(outline)
    if empty := next((key for key, value in tensors.items() if value.is_meta), None):
        raise ValueError(f"`{empty}` is on the meta device, so rank 0 has no values to send.")


def _kept(place: Place | None, whole: torch.Tensor) -> torch.Tensor:
    """A copy of what this rank needs of a whole tensor."""
    if place is None or not whole.dim():
        return whole.clone()
    handle, number, owner = place
    if owner is not None:
        return as_owned_value(handle, owner, whole.shape, whole.dtype, whole.clone())
    if whole.shape != whole_shape(handle, number):  # for the load to judge
        return whole.clone()
    return as_value(handle, number, take_piece(handle, number, whole).clone())


def _broadcast(
    groups: list[Group], action: str, tensors: dict[Any, torch.Tensor]
) -> Iterator[tuple[Any, torch.Tensor]]:
    """The first rank's tensors, a few at a time. Each is valid until the next is asked for."""
    forms = from_first(groups, action, {key: (tuple(t.shape), t.dtype) for key, t in tensors.items()})
    buckets: list[dict[Any, int]] = []
    for key, (shape, dtype) in forms.items():
        size = torch.Size(shape).numel() * dtype.itemsize
        last = buckets[-1] if buckets else {}
        if last and sum(last.values()) + size <= _BUCKET_BYTES and forms[next(iter(last))][1] == dtype:
            last[key] = size
        else:
            buckets.append({key: size})
    device = groups[0].device if groups else torch.device("cpu")
    largest = max((sum(bucket.values()) for bucket in buckets), default=0)
    memory = torch.empty(largest, dtype=torch.uint8, device=device)
    for bucket in buckets:
        flat = memory[: sum(bucket.values())]
        parts = zip(bucket, flat.split(list(bucket.values())), strict=True)
        wholes = {key: part.view(forms[key][1]).view(forms[key][0]) for key, part in parts}
        for key in bucket if is_first(groups) else ():
            wholes[key].copy_(tensors[key].detach())
        for group in groups:
            group.broadcast(action, flat, group.device)
        yield from wholes.items()
