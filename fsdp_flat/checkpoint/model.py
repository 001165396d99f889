"""A model's state dict, with the plain model's keys.

The modules' own `state_dict` code runs, hooks and all, while their attributes show the values.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .._comm import Transport
from .._construction.survey import flat_key
from .._features.summon import check_at_rest, resting_handles
from .._runtime.operations import ensure, operation
from .._runtime.unit import Unit, modules_in, units_in
from .._runtime.updates import check_usable
from .._storage.flat_param import FlatParamHandle, State
from .._storage.tensor_parallel import blocks_of
from .names import handles_in, unit_around
from .values import Form, Kind, as_shard, as_value, export, from_whole, share_scalars

#: The modules whose state dict is being taken, and in which form.
SAVING: dict[nn.Module, Form] = {}
# The id of the last dict that got a handle's whole tensors, and their storages.
_GIVEN: "weakref.WeakKeyDictionary[FlatParamHandle, tuple[int, list[Any]]]" = weakref.WeakKeyDictionary()


def sharded_handles(module: nn.Module, call: str, needs_others: bool = True) -> list[FlatParamHandle]:
    """The handles whose parameters in `module` are not whole now. Buffers get their own precision back."""
    resting_handles(units_in(module), call)
    handles = [handle for handle in handles_in(module) if not handle.bound]
    if handles:
        check_at_rest(handles, call)
    if (unit := unit_around(module)) and not any(handle.holders for handle in unit.family):
        unit.buffers.restore()
    if needs_others and any(
        h.state is State.SUMMONED_ELSEWHERE and h.transport.group.size > 1 for h in handles
    ):
        raise RuntimeError(
            f"Inside summon_full_params(rank0_only=True), only the first rank can call {call}. Call it there "
            "alone, or on all ranks outside the summon."
        )
    return handles


@contextlib.contextmanager
def showing(shown: dict[FlatParamHandle, Sequence[Any]]) -> Iterator[None]:
    """Put these values in the modules' attributes, one for each of a handle's parameters."""
    with contextlib.ExitStack() as stack:
        for handle, tensors in shown.items():
            bindings = handle.bindings()
            assert bindings is not None
            stack.callback(ensure(bindings.rest))
            bindings.show_values(tensors)
        yield


@operation("state_dict()")
def take_state_dict(module: nn.Module, form: Form, destination: Any, collect: Callable[[], Any]) -> Any:
    """Have `collect` make the dict while the values are shown. All ranks must call it."""
    handles = sharded_handles(module, "state_dict()", needs_others=form.is_snapshot)
    check_usable(handles, "state_dict()")
    with _torch.inference_mode(False):
        values = _values(handles, form)
    if not form.kept:
        return _LeftOut() if destination is None else destination
    earlier = len(destination or ())
    if form.kind is Kind.WHOLE:
        _keep_ties(values, destination or {})
    modules = [each for each in modules_in(module) if each not in SAVING]

    @ensure
    def end() -> None:
        for each in modules:
            SAVING.pop(each, None)

    try:
        SAVING.update(dict.fromkeys(modules, form))
        with showing(values):
            state = collect()
    finally:
        end()
    # Buffers and ignored parameters follow the form too.
    copies = form.kind in (Kind.ROWS, Kind.DTENSORS)
    if form.to_cpu or copies:
        exported = {
            id(each.untyped_storage()) for shown in values.values() for each in shown if _is_dense(each)
        }
        for key in list(itertools.islice(reversed(state), max(0, len(state) - earlier))):
            if isinstance(value := state[key], torch.Tensor):
                copy = copies and _is_dense(value) and id(value.untyped_storage()) not in exported
                state[key] = value.to("cpu" if form.to_cpu else value.device, copy=copy)
    if form.kind is Kind.WHOLE:
        for handle, wholes in values.items():
            _GIVEN[handle] = id(state), [weakref.ref(whole.untyped_storage()) for whole in wholes]
    return state


class _LeftOut(collections.OrderedDict[str, Any]):
    """The empty dict of `rank0_only`, from which torch's `ignore_frozen_params` still removes keys."""

    def pop(self, key: str, default: Any = None) -> Any:
        return super().pop(key, default)

    def __reduce__(self) -> Any:
        return collections.OrderedDict(self).__reduce__()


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
        in_shared_memory = transport.name == "shm" and transport.group.size > 1
        if form.is_snapshot and in_shared_memory and not any(map(blocks_of, members)):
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
            values[handle] = [from_whole(handle, view, form) for view in views]
            gather.release()
    transport.close(action)
    return values


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided


def _keep_ties(values: dict[FlatParamHandle, Sequence[Any]], destination: dict[str, Any]) -> None:
    """Wrappers side by side in a plain module each gather a weight that they share. Keep one copy of it."""
    for handle, wholes in values.items():
        last, storages = _GIVEN.get(handle, (None, []))
        if last == id(destination) and any(each() is not None for each in storages):
            newer = {id(each()): whole for each, whole in zip(storages, wholes, strict=True)}
            for key, value in destination.items():
                whole = newer.get(id(value.untyped_storage())) if _is_dense(value) else None
                if whole is not None and (value.shape, value.stride()) == (whole.shape, whole.stride()):
                    destination[key] = whole
