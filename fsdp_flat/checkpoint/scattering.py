"""Gives each rank its pieces of whole state that only the first rank has. All ranks must make each call."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._comm import Group
from .._comm.outcomes import together
from .blocks import whole_shape
from .names import Names, Place, uncompiled
from .optimizer import State
from .optimizer_loading import check_structure
from .ranks import from_first, groups_of, is_first, pack
from .values import as_owned_value, as_value, take_piece

#: Tensors below this size share a broadcast.
_BUCKET_BYTES = 1 << 20
_Tensors = dict[Any, torch.Tensor]


def model_state(names: Names, state: Mapping[str, Any]) -> dict[str, Any]:
    def split() -> tuple[Any, _Tensors]:
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        return ({**state, **dict.fromkeys(tensors)}, getattr(state, "_metadata", {})), tensors

    (plain, metadata), wholes = _send(groups_of(names.units), "scattered a state dict", split)
    result: Any = collections.OrderedDict(plain)
    result._metadata = metadata
    result.update((key, _kept(names.place(uncompiled(key)), whole)) for key, whole in wholes)
    return result


def optimizer_state(names: Names, saved: Any) -> State:
    def split() -> tuple[Any, _Tensors]:
        check_structure(saved)
        outline, tensors = dict(saved["state"]), {}
        for name, state in saved["state"].items():
            if isinstance(state, Mapping):
                large = {k: v for k, v in state.items() if isinstance(v, torch.Tensor) and v.dim()}
                outline[name] = {**state, **dict.fromkeys(large)}
                tensors.update({(name, key): value for key, value in large.items() if names.canonical(name)})
        return {"state": outline, "param_groups": saved["param_groups"]}, tensors

    result, wholes = _send(groups_of(names.units), "scattered optimizer state", split)
    for (name, key), whole in wholes:
        result["state"][name][key] = _kept(names.place(names.canonical(name) or ""), whole)
    return result


def _send(groups: list[Group], action: str, split: Callable[[], tuple[Any, _Tensors]]) -> tuple[Any, Any]:
    """The outline into which the first rank splits its state, and an iterator over the tensors."""
    with together(groups, action):  # fail now, and so on all ranks, rather than halfway through sending
        outline, tensors = split() if is_first(groups) else (None, {})
        pack(outline)
        if empty := next((key for key, value in tensors.items() if value.is_meta), None):
            raise ValueError(f"`{empty}` is on the meta device, so rank 0 has no values to send.")
    return from_first(groups, action, outline), _broadcast(groups, action, tensors)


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


def _broadcast(groups: list[Group], action: str, tensors: _Tensors) -> Iterator[tuple[Any, torch.Tensor]]:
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
