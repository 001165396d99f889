"""An optimizer's state under the plain model's names, whole or sharded.

State that has one element for each of its parameter's is cut like the parameter. Any other value,
such as `step`, must be the same on all ranks that hold part of the parameter.
"""

import copy
import functools
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .._base._torch import without_torch_function
from .._base.collector import collector_paused
from .._comm import Group
from .._features.summon import check_at_rest, check_sharded
from .._storage.flat_param import FlatParamHandle
from .names import Names
from .piece_tensor import PieceTensor
from .ranks import pack
from .raw_state import State, is_piece
from .values import Form, as_owned_value, export, from_piece, share_scalars

#: For each key of a parameter's state: the dtype of a piece, the dtype and shape of a tensor that one rank
#: owns, or else the packed value.
_Description = dict[Any, torch.dtype | tuple[torch.dtype, torch.Size] | bytes]


def param_groups(model: nn.Module, optim_input: Any, optimizer: Any) -> list[list[torch.Tensor]]:
    """The parameters of each group: the optimizer's, or those it was built from, or the model's."""
    if optim_input is None and optimizer is not None:
        optim_input = optimizer.param_groups
    given: list[Any] = list(model.parameters() if optim_input is None else optim_input)
    if not given:
        raise ValueError("optim_input is empty. Pass what the optimizer was built from, or the optimizer.")
    groups = [group["params"] for group in given] if all(isinstance(g, dict) for g in given) else [given]
    groups = [[group] if isinstance(group, torch.Tensor) else list(group) for group in groups]
    if not all(isinstance(param, torch.Tensor) for group in groups for param in group):
        raise TypeError("optim_input must hold parameters, or dicts with `params`, and not both.")
    return groups


def check_resting(handles: Sequence[FlatParamHandle], call: str) -> None:
    check_at_rest(handles, call)
    for handle in handles:
        check_sharded(handle, call)


@collector_paused()
def named_state(names: Names, groups: list[list[torch.Tensor]], raw: State, form: Form) -> State:
    """Turn what `optimizer.state_dict()` returned, with or without its groups, into `form`.

    All ranks must call it. The state comes in the model's order, which is the same on all of them.
    """
    check_resting(names.handles, "optim_state_dict()")
    params, saved_groups = [param for group in groups for param in group], raw.get("param_groups")
    keys: Sequence[Any] = range(len(params))
    if saved_groups is not None:
        if [len(group["params"]) for group in saved_groups] != [len(group) for group in groups]:
            raise ValueError(
                "The state dict's parameter groups are not those of the optimizer or optim_input."
            )
        keys = [key for group in saved_groups for key in group["params"]]
    rest = dict(raw["state"])
    states = {id(param): rest.pop(key, {}) for key, param in zip(keys, params, strict=True)}
    exported = _export_states(names, states, form)
    if not form.kept:
        return {}
    state = {key: value for key, value in rest.items() if isinstance(key, str)}  # of no one parameter
    for name, param in names.originals.items():
        if names.place(name) is None and id(param) in states:
            exported[id(param)] = {k: _unsharded(k, v, form) for k, v in states.pop(id(param)).items()}
        if found := exported.pop(id(param), None):  # so a tied one comes under its first name only
            state[name] = found
    if saved_groups is None:
        return {"state": state}
    named_groups = []
    for saved, members in zip(saved_groups, groups, strict=True):
        listed = [name for param in members for name in names.of(param)]
        group = copy.deepcopy({key: value for key, value in saved.items() if key != "params"})
        if "param_names" in group:
            group["param_names"] = list(listed)
        if listed or not members:
            named_groups.append({**group, "params": listed})
    return {"state": state, "param_groups": named_groups}


def _unsharded(key: Any, value: Any, form: Form) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    return value.to("cpu" if form.to_cpu or key == "step" else value.device, copy=form.is_snapshot)


def _export_states(names: Names, states: dict[int, State], form: Form) -> dict[int, State]:
    """From the state of the optimizer's parameters to that of the originals, both by id."""
    by_group: dict[Group, list[FlatParamHandle]] = {}
    for handle in names.handles:
        by_group.setdefault(handle.transport.group, []).append(handle)
    exported: dict[int, State] = {}
    for group, handles in by_group.items():
        local = [[_unmarked(states.get(id(param), {})) for param in h.params] for h in handles]
        owners = [[names.owners.get(id(param)) for param in h.params] for h in handles]
        # One round settles what there is, as a rank with nothing of a parameter has no state for it.
        mine = [
            list(map(_describe, *each))
            for each in zip([h.params for h in handles], local, owners, strict=True)
        ]
        action = f"gathered the optimizer state of {handles[0].label}"
        said = group.channel.agree(action, value=pack(mine)).values
        heard = [(pickle.loads(packed), ranks) for packed, ranks in said.items()]
        heard.sort(key=lambda each: each[1] & -each[1])  # by their first rank
        slots = []
        for at, handle in enumerate(handles):
            agreed = [
                _agree(handle, number, owner, [(all_of[at][number], ranks) for all_of, ranks in heard])
                for number, owner in enumerate(owners[at])
            ]
            with _torch.inference_mode(False):
                results = _export(handle, agreed, local[at], owners[at], form)
            for param, shape, result in zip(handle.originals, handle.layout.shapes, results, strict=True):
                exported[id(param)] = result
                if not shape and names.owners.get(id(param)) is None:
                    slots += [(result, key) for key, v in result.items() if isinstance(v, PieceTensor)]
        share_scalars(group, action, slots)
    return exported


def _unmarked(state: State) -> State:
    return {key: value.local if isinstance(value, PieceTensor) else value for key, value in state.items()}


def _describe(param: torch.Tensor, state: State, owner: int | None) -> _Description:
    if owner is not None:
        return {
            k: (v.dtype, v.shape) if torch.is_tensor(v) and v.dim() else pack(v) for k, v in state.items()
        }
    with without_torch_function():
        held = param.shape
    return {key: value.dtype if is_piece(held, value) else pack(value) for key, value in state.items()}


def _agree(
    handle: FlatParamHandle, number: int, owner: int | None, heard: list[tuple[_Description, int]]
) -> _Description:
    """What the ranks that hold part of a parameter say of its state. Each set of ranks is a mask of bits."""
    layout = handle.layout
    if owner is not None:
        heard = [each for each in heard if each[1] >> owner & 1]
    elif len(heard) > 1 and handle.use_orig_params and layout.numels[number]:
        begin, end = layout.offsets[number], layout.offsets[number] + layout.numels[number] - 1
        holders = (2 << end // layout.shard_numel) - (1 << begin // layout.shard_numel)
        heard = [each for each in heard if each[1] & holders]
    first, first_ranks = heard[0]
    for other, ranks in heard[1:]:
        for key in (*first, *other):
            if first.get(key) != other.get(key):
                name = handle.transport.channel.name_ranks
                raise RuntimeError(
                    f"The optimizer's `{key}` for `{handle.names[number]}` differs between "
                    f"{name(first_ranks)} and {name(ranks)}, so the pieces cannot be joined. State must have "
                    "its parameter's shape, or be the same on all ranks. Otherwise save each rank's "
                    "optimizer.state_dict()."
                )
    return first


def _export(
    handle: FlatParamHandle, agreed: list[_Description], states: list[State], owners: list[Any], form: Form
) -> list[State]:
    """The state of each original, from that of each of `handle.params`. All ranks must call it."""
    own, empty = handle.cut.own, functools.partial(torch.empty, device=handle.params[0].device)
    if not handle.use_orig_params:
        agreed = agreed * len(handle.originals)
    columns: dict[tuple[Any, torch.dtype], list[Any]] = {}
    for key, said in dict.fromkeys(item for description in agreed for item in description.items()):
        if not isinstance(said, torch.dtype):
            continue
        if handle.use_orig_params:  # an empty piece has no state to take
            pieces: list[Any] = [
                None
                if each.get(key) != said
                else state[key]
                if piece.numel
                else empty(piece.shape, dtype=said)
                for each, state, piece in zip(agreed, states, own.pieces, strict=True)
            ]
        else:
            pieces = own.views(states[0][key])
        action = f"gathered the optimizer's `{key}` of {handle.label}"
        columns[key, said] = export(handle, pieces, said, form, action)
    results: list[State] = [{} for _ in agreed]
    for at, description in enumerate(agreed):
        for key, said in description.items():
            if isinstance(said, torch.dtype):
                value = columns[key, said][at]
            elif isinstance(said, tuple):
                value = from_piece(
                    handle, as_owned_value(handle, owners[at], said[1], said[0], states[at].get(key)), form
                )
            elif torch.is_tensor(value := pickle.loads(said)) and key != "step":
                value = value.to(form.device(handle))
            results[at][key] = value
    return results
