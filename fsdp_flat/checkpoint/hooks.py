"""Four methods of torch's that have no hook early enough, wrapped when the first model is.

They change nothing for a module without units, or an optimizer without sharded parameters.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._runtime.unit import wrappers_in
from .._storage.flat_param import FlatParamHandle, handle_of
from .._storage.tensor_parallel import blocks_of
from ..errors import ShardedError
from . import _torch
from .blocks import in_block
from .names import owners_of
from .optimizer import State, export_states, is_piece, states_by_param
from .optimizer_loading import counter_keys, is_cut
from .piece_tensor import PieceTensor
from .values import Form, Kind, as_value, check_range, extent, take_range


@functools.cache
def install(load_model: Callable[[nn.Module, Any, bool, bool], Any]) -> None:
    load_module, save_optimizer, load_optimizer, restore_optimizer = (
        nn.Module.load_state_dict,
        Optimizer.state_dict,
        Optimizer.load_state_dict,
        Optimizer.__setstate__,
    )

    # A plain module that holds wrappers does not call their `load_state_dict`, nor tell them of errors.
    @functools.wraps(load_module)
    def load_with_units(self: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        sharded = bool(wrappers_in(self))
        return (load_model if sharded else load_module)(self, state_dict, strict, assign)

    @functools.wraps(save_optimizer)
    def save_marked(self: Optimizer) -> State:
        return _mark_pieces(self, save_optimizer(self))

    @functools.wraps(load_optimizer)
    def load_unmarked(self: Optimizer, state_dict: State) -> None:
        load_optimizer(self, _take_pieces(self, state_dict))

    # Some optimizers, such as those of bitsandbytes, load without their base class until this last step.
    @functools.wraps(restore_optimizer)
    def restore_unmarked(self: Optimizer, state: State) -> None:
        states = [each for each in state.get("state", {}).values() if type(each) is dict]
        if "param_groups" in vars(self) and any(
            isinstance(v, PieceTensor) for s in states for v in s.values()
        ):
            state["state"].update(_take_pieces(self, state)["state"])
        restore_optimizer(self, state)

    Optimizer.__setstate__ = restore_unmarked  # type: ignore[method-assign]
    nn.Module.load_state_dict = load_with_units  # type: ignore[method-assign]
    Optimizer.state_dict = save_marked  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_unmarked  # type: ignore[method-assign]


def _sharded_params(optimizer: Optimizer, raw: State) -> list[tuple[Any, torch.Tensor, FlatParamHandle, Any]]:
    """For each parameter that is cut among ranks: its key in `raw`, itself, its handle and its index."""
    found, indices = [], {}
    for saved, group in zip(raw.get("param_groups", ()), optimizer.param_groups, strict=False):
        for key, param in zip(saved["params"], group["params"], strict=False):
            handle = handle_of(param)
            if handle is not None and (handle.transport.group.size > 1 or blocks_of(handle)):
                if id(param) not in indices:
                    indices.update({id(each): at for at, each in enumerate(handle.params)})
                if id(param) in indices:  # else a placeholder, which a step refuses
                    found.append((key, param, handle, indices[id(param)] if handle.use_orig_params else None))
    return found


def _mark_pieces(optimizer: Optimizer, raw: State) -> State:
    """Say which state is a piece. DCP takes a plain tensor to be the same on all ranks, and keeps one."""
    sharded = _sharded_params(optimizer, raw)
    if not sharded:
        return raw
    state = dict(raw["state"])
    options, owners = _torch.running_options("_get_optim_state_dict"), owners_of(optimizer)
    if owners and not (options and options.full_state_dict):
        return raw  # only the owner has a parameter's keys, so DCP keeps them all
    if options:
        if not all(handle.use_orig_params for _, _, handle, _ in sharded):
            raise ShardedError(
                "torch's get_state_dict and set_state_dict cannot name the optimizer state of flat "
                "parameters. Use those of fsdp_flat.checkpoint, or wrap with use_orig_params=True."
            )
        exported = export_states(
            dict.fromkeys(handle for _, _, handle, _ in sharded),
            states_by_param([group["params"] for group in optimizer.param_groups], raw),
            Form(Kind.WHOLE if options.full_state_dict else Kind.PIECES, options.cpu_offload),
            owners,
        )
        state.update({key: exported[id(param)] for key, param, _, _ in sharded if exported.get(id(param))})
        return {**raw, "state": state}
    for key, _, handle, index in sharded:
        if key in state:
            held, values = extent(handle, index)[2], state[key].items()
            state[key] = {k: as_value(handle, index, v) if is_piece(held, v) else v for k, v in values}
    return {**raw, "state": state}


def _take_pieces(optimizer: Optimizer, raw: State) -> State:
    """Cut whole and marked values down to what this rank's parameters need."""
    sharded = _sharded_params(optimizer, raw)
    if not sharded or owners_of(optimizer):
        return raw
    state = dict(raw["state"])
    counters = functools.cache(
        lambda: counter_keys(s for s in raw["state"].values() if isinstance(s, Mapping))
    )
    for key, _, handle, index in sharded:
        if key not in state:
            continue
        shape, start, held = extent(handle, index)
        stop = start + math.prod(held)
        state[key] = dict(state[key])
        for name, value in state[key].items():
            if not isinstance(value, torch.Tensor) or (
                type(value) is torch.Tensor and (value.shape == held or (shape and not value.ndim))
            ):
                continue
            marked = isinstance(value, PieceTensor)
            try:
                value = in_block(handle, index, value)
                if is_cut(shape, name, value, set() if marked else counters()):
                    check_range(value, start, stop)
                    piece = take_range(value, start, stop, held)
                    state[key][name] = piece if marked else piece.clone()
                elif marked:
                    raise ValueError(f"it has shape {tuple(value.shape)}, but the parameter has {shape}")
            except ValueError as error:
                raise ValueError(
                    f"The optimizer's `{name}` for `{handle.names[index or 0]}` cannot be loaded: {error}."
                ) from None
    groups = [{**group, "params": _Keys(group["params"])} for group in raw["param_groups"]]
    return {**raw, "state": state, "param_groups": groups}


class _Keys(list[Any]):
    """torch searches this list for each tensor that it loads, which would take quadratic time."""

    @functools.cached_property
    def _members(self) -> set[Any]:
        return set(self)

    def __contains__(self, key: object) -> bool:
        return key in self._members
