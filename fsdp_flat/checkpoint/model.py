"""A model's state dict, with the plain model's keys.

The modules' own `state_dict` code runs, hooks and all, while their attributes show the values.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._comm import Transport
from .._construction.survey import flat_key
from .._features.summon import WHOLE_ELSEWHERE, resting_handles
from .._runtime.unit import Unit
from .._storage.flat_param import FlatParamHandle
from .._storage.tensor_parallel import blocks_of
from .values import Form, Kind, as_shard, as_value, copy_to, export, share_scalars

#: The units whose state dict is being taken, and in which form.
SAVING: dict[Unit, Form] = {}
# The id of the last dict that got a handle's whole tensors, and their storages.
_GIVEN: "weakref.WeakKeyDictionary[FlatParamHandle, tuple[int, list[Any]]]" = weakref.WeakKeyDictionary()


def check_partners(handles: list[FlatParamHandle], call: str) -> None:
    """Refuse to wait for a rank that has whole weights, and so will not come."""
    if not WHOLE_ELSEWHERE.isdisjoint(handles):
        raise RuntimeError(
            f"Inside summon_full_params(rank0_only=True), only the first rank can call {call}. Call it there "
            "alone, or on all ranks outside the summon."
        )


@contextlib.contextmanager
def showing(shown: dict[FlatParamHandle, Sequence[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for handle, tensors in shown.items():
            bindings = handle.bindings()
            assert bindings is not None
            stack.callback(bindings.rest)
            bindings.show_values(tensors)
        yield


@contextlib.contextmanager
def saving(units: list[Unit], form: Form, destination: dict[str, Any]) -> Iterator[None]:
    """Show the values, for the body to put into `destination`. All ranks must enter."""
    handles = resting_handles(units, "state_dict()")
    if form.kind in (Kind.WHOLE, Kind.ROWS):
        check_partners([handle for handle in handles if handle.transport.group.size > 1], "state_dict()")
    with torch.inference_mode(False):
        values = _values(handles, form)
    if form.kind is Kind.WHOLE and form.kept:
        _keep_ties(values, destination)
    earlier = len(destination)
    SAVING.update(dict.fromkeys(units, form))
    try:
        with showing(values):
            yield
    finally:
        for unit in units:
            del SAVING[unit]
    if form.to_cpu:  # buffers and ignored parameters
        for key in list(itertools.islice(reversed(destination), max(0, len(destination) - earlier))):
            if isinstance(destination[key], torch.Tensor):
                destination[key] = destination[key].cpu()


def flat_entries(unit: Unit) -> dict[str, torch.Tensor]:
    """What a unit adds to a local state dict."""
    entries = {}
    for number, handle in enumerate(unit.own):
        if not handle.summoned:
            shard = handle.shard.local.detach()
            if handle.has_moved():  # by a cast, say, and no forward has made a new shard since
                shard = as_shard(handle, handle.pieces(), handle.params[0].dtype)
            entries[flat_key(number)] = as_value(handle, None, shard)
    return entries


def _values(handles: list[FlatParamHandle], form: Form) -> dict[FlatParamHandle, Sequence[Any]]:
    if form.kind is Kind.FLAT:
        return {handle: [None] * len(handle.originals) for handle in handles}
    by_transport: dict[Transport, list[FlatParamHandle]] = {}
    for handle in handles:
        by_transport.setdefault(handle.transport, []).append(handle)
    values: dict[FlatParamHandle, Any] = {}
    for transport, members in by_transport.items():
        if form.kind is Kind.WHOLE and transport.name == "shm" and not any(map(blocks_of, members)):
            values |= _read_in_place(transport, members, form)
        for handle in members:
            if handle not in values:
                pieces, action = handle.pieces(), f"gathered {handle.label} for state_dict()"
                values[handle] = export(handle, pieces, pieces[0].dtype, form, action)
        if form.kind is Kind.PIECES:
            slots = [
                (values[h], at) for h in members for at, shape in enumerate(h.layout.shapes) if not shape
            ]
            share_scalars(transport.group, "took a sharded state_dict()", slots)
    return values


def _read_in_place(
    transport: Transport, handles: list[FlatParamHandle], form: Form
) -> dict[FlatParamHandle, list[Any]]:
    """Copy straight out of shared memory, with two rounds for all handles that lie there."""
    action = f"gathered {handles[0].label} for state_dict()"
    moved = transport.open(action, sum(handle.has_moved() << at for at, handle in enumerate(handles)))
    values = {}
    for at, handle in enumerate(handles):
        if not moved >> at & 1:
            gather = transport.gather(handle.shard, handle.dtype, handle.label)
            views = gather.wait().views(handle.cut.whole, handle.dtype)
            values[handle] = [copy_to(form.device(handle), view) for view in views]
            gather.release()
    transport.close(action)
    return values


def _keep_ties(values: dict[FlatParamHandle, Sequence[Any]], destination: dict[str, Any]) -> None:
    """Wrappers side by side in a plain module gather a weight that they share once each."""
    for handle, wholes in values.items():
        last, storages = _GIVEN.get(handle, (None, []))
        _GIVEN[handle] = id(destination), [weakref.ref(whole.untyped_storage()) for whole in wholes]
        if last == id(destination) and any(each() is not None for each in storages):
            newer = {id(each()): whole for each, whole in zip(storages, wholes, strict=True)}
            for key, value in destination.items():
                if type(value) is torch.Tensor and value.layout is torch.strided:
                    whole = newer.get(id(value.untyped_storage()))
                    if whole is not None and (value.shape, value.stride()) == (whole.shape, whole.stride()):
                        destination[key] = whole
