"""An optimizer's state under the plain model's names, whole or sharded.

State that has one element for each of its parameter's is cut like the parameter. Any other value,
such as `step`, must be the same on all ranks that hold part of the parameter.
"""

import copy
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._base.collector import collector_paused
from .._comm import Group
from .._features.summon import check_at_rest, check_sharded
from .._storage.flat_param import FlatParamHandle
from .names import Names
from .piece_tensor import PieceTensor
from .ranks import pack
from .values import Form, Kind, as_owned_value, export, share_scalars

State = dict[Any, Any]
#: For each key of a parameter's state: the dtype of a piece, or else the packed value.
_Description = dict[Any, torch.dtype | bytes]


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


def states_by_param(groups: list[list[torch.Tensor]], raw: State) -> dict[torch.Tensor, State]:
    """Each parameter's state in what `optimizer.state_dict()` returned."""
    if [len(group["params"]) for group in raw["param_groups"]] != [len(group) for group in groups]:
        raise ValueError("The state dict's parameter groups are not those of the optimizer or optim_input.")
    return {
        param: raw["state"][key]
        for saved, params in zip(raw["param_groups"], groups, strict=True)
        for key, param in zip(saved["params"], params, strict=True)
        if key in raw["state"]
    }


@collector_paused()
def named_state(names: Names, groups: list[list[torch.Tensor]], raw: State, form: Form) -> State:
    """Turn what `optimizer.state_dict()` returned into `form`. All ranks must call it."""
    check_resting(names.handles, "optim_state_dict()")
    states = states_by_param(groups, raw)
    exported = export_states(names.handles, states, form, names.owners)
    if not form.kept:
        return {}
    of_params = {key for saved in raw["param_groups"] for key in saved["params"]}
    state = {
        key: value for key, value in raw["state"].items() if isinstance(key, str) and key not in of_params
    }
    named_groups = []
    for saved, params in zip(raw["param_groups"], groups, strict=True):
        listed = []
        for param in params:
            for name in names.of(param):
                listed.append(name)
                if names.place(name) is None and param in states:
                    state[name] = {key: _unsharded(key, v, form) for key, v in states[param].items()}
                elif found := exported.get(id(names.originals[name])):
                    state[name] = found
        group = copy.deepcopy({key: value for key, value in saved.items() if key != "params"})
        if "param_names" in group:
            group["param_names"] = list(listed)
        if listed or not params:
            named_groups.append({**group, "params": listed})
    return {"state": state, "param_groups": named_groups}


def export_states(
    handles: Iterable[FlatParamHandle], states: dict[torch.Tensor, State], form: Form, owners: dict[int, int]
) -> dict[int, State]:
    """The state of each original, by its id. All ranks must call it."""
    by_group: dict[Group, list[FlatParamHandle]] = {}
    for handle in handles:
        by_group.setdefault(handle.transport.group, []).append(handle)
    exported: dict[int, State] = {}
    for group, members in by_group.items():
        if owners:
            exported |= _export_owned(members, states, form, owners)
            continue
        # One round settles what there is, as a rank with nothing of a parameter may have no state for it.
        mine = [[_describe(param, states.get(param, {})) for param in h.params] for h in members]
        action = f"gathered the optimizer state of {members[0].label}"
        said = group.channel.agree(action, value=pack(mine)).values
        heard = [(pickle.loads(packed), ranks) for packed, ranks in said.items()]
        heard.sort(key=lambda each: each[1] & -each[1])
        for at, handle in enumerate(members):
            agreed = [
                _agree(handle, number, [(all_of[at][number], ranks) for all_of, ranks in heard])
                for number in range(len(handle.params))
            ]
            with torch.inference_mode(False):
                results = _export(handle, agreed, [states.get(param, {}) for param in handle.params], form)
            exported.update(zip(map(id, handle.originals), results, strict=True))
        scalars = [
            exported[id(p)]
            for h in members
            for p, shape in zip(h.originals, h.layout.shapes, strict=True)
            if not shape
        ]
        slots = [(each, key) for each in scalars for key in each if isinstance(each[key], PieceTensor)]
        share_scalars(group, action, slots)
    return exported


def is_piece(shape: Sequence[int], value: Any) -> bool:
    """Whether a value of state has an element for each of its parameter's piece. A 0-D one may not."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == shape


def local_of(value: Any) -> Any:
    return value.local if isinstance(value, PieceTensor) else value


def _unsharded(key: Any, value: Any, form: Form) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    device = "cpu" if form.to_cpu or key == "step" else value.device
    return value.to(device, copy=form.kind is Kind.WHOLE)


def _describe(param: torch.Tensor, state: State) -> _Description:
    values = ((key, local_of(value)) for key, value in state.items())
    return {key: value.dtype if is_piece(param.shape, value) else pack(value) for key, value in values}


def _agree(handle: FlatParamHandle, number: int, heard: list[tuple[_Description, int]]) -> _Description:
    """What the ranks that hold part of a parameter say of its state."""
    layout = handle.layout
    if len(heard) > 1 and handle.use_orig_params and layout.numels[number]:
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
    handle: FlatParamHandle, agreed: list[_Description], states: list[State], form: Form
) -> list[State]:
    own, count = handle.cut.own, len(handle.originals)
    if not handle.use_orig_params:
        agreed = agreed * count
    columns: dict[tuple[Any, torch.dtype], list[Any]] = {}
    for key, said in dict.fromkeys(item for description in agreed for item in description.items()):
        if isinstance(said, torch.dtype):
            if handle.use_orig_params:
                pieces = [
                    None
                    if description.get(key) != said
                    else local_of(state[key])
                    if piece.numel
                    else torch.empty(piece.shape, dtype=said, device=handle.params[0].device)
                    for description, state, piece in zip(agreed, states, own.pieces, strict=True)
                ]
            else:
                pieces = list(own.views(local_of(states[0][key])))
            action = f"gathered the optimizer's `{key}` of {handle.label}"
            columns[key, said] = export(handle, pieces, said, form, action)
    device = form.device(handle)
    results = []
    for number, description in enumerate(agreed if form.kept else [{}] * count):
        result = {}
        for key, said in description.items():
            value = pickle.loads(said) if isinstance(said, bytes) else columns[key, said][number]
            moves = isinstance(said, bytes) and isinstance(value, torch.Tensor) and key != "step"
            result[key] = value.to(device) if moves else value
        results.append(result)
    return results


def _export_owned(
    handles: list[FlatParamHandle], states: dict[torch.Tensor, State], form: Form, owners: dict[int, int]
) -> dict[int, State]:
    """For an optimizer that keeps each parameter's state whole, on one rank of the handles' group."""
    params = [(handle, param) for handle in handles for param in handle.params if id(param) in owners]
    mine = {
        at: {k: v.to("meta") if isinstance(v, torch.Tensor) and v.dim() else v for k, v in states[p].items()}
        for at, (_, p) in enumerate(params)
        if states.get(p)
    }
    action = f"gathered the optimizer state of {handles[0].label} from its owners"
    said = handles[0].transport.channel.agree(action, value=pack(mine)).values
    described = {at: state for packed in said for at, state in pickle.loads(packed).items()}
    exported = {}
    for at, state in sorted(described.items()):
        handle, param = params[at]
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                whole = states.get(param, {}).get(key)
                value = as_owned_value(handle, owners[id(param)], value.shape, value.dtype, whole)
                value = value.full_tensor() if form.kind is Kind.WHOLE else value
                state[key] = None if not form.kept else value.cpu() if form.to_cpu else value
        exported[id(param)] = state
    return exported
