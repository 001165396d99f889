"""Gives each rank its pieces of whole state that only the first rank has. All ranks must make each call."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._comm import Group
from .._comm.outcomes import together
from .names import Names
from .optimizer import State
from .optimizer_loading import check_structure
from .ranks import from_first, is_first, pack

#: Tensors below this size share a broadcast.
_BUCKET_BYTES = 1 << 20
_ACTION = "sent its state to the other ranks"
_Tensors = dict[Any, torch.Tensor]


def model_state(names: Names, state: Mapping[str, Any]) -> dict[str, Any]:
    with together(names.groups, "scattered a state dict"):
        given = state if is_first(names.groups) else {}
        outline, tensors = _split({name: {"": value} for name, value in given.items()})
    result: Any = collections.OrderedDict((k, v[""]) for k, v in _send(names, outline, tensors).items())
    result._metadata = from_first(names.groups, _ACTION, getattr(state, "_metadata", {}))
    return result


def optimizer_state(names: Names, saved: Any) -> State:
    with together(names.groups, "scattered optimizer state"):
        given = saved if is_first(names.groups) else {"state": {}}
        check_structure(given)
        outline, tensors = _split(given["state"])
        pack(rest := {**given, "state": None})
    # A pipeline stage may be given all stages' state.
    tensors = {(name, key): value for (name, key), value in tensors.items() if names.canonical(name)}
    return {**from_first(names.groups, _ACTION, rest), "state": _send(names, outline, tensors)}


def _split(states: State) -> tuple[State, _Tensors]:
    """Take the tensors out of each name's dict. It fails now rather than halfway through sending."""
    outline, tensors = dict(states), {}
    for name, state in states.items():
        if isinstance(state, Mapping):
            outline[name] = dict(state)
            for key, value in state.items():
                if torch.is_tensor(value) and value.is_meta:
                    raise ValueError(f"`{name}` is on the meta device, so rank 0 has no values to send.")
                if torch.is_tensor(value) and value.dim():
                    outline[name][key], tensors[name, key] = None, value
    pack(outline)
    return outline, tensors


def _send(names: Names, outline: State, tensors: _Tensors) -> State:
    """The first rank's outline, filled in with a copy of what this rank needs of each tensor."""
    states = from_first(names.groups, _ACTION, outline)
    for (name, key), whole in _broadcast(names.groups, _ACTION, tensors):
        extent = place.extent(whole.shape) if (place := names.place(names.canonical(name) or "")) else None
        if extent and extent.shape == whole.shape:
            states[name][key] = extent.wrap(extent.take(whole, keep=True))
        else:  # not sharded, or of another shape, which the load judges
            states[name][key] = whole.clone()
    return states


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
