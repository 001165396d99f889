"""`save_checkpoint` and `load_checkpoint`: all that a run needs to resume, in one call.

The checkpoint's keys, which later versions must go on reading:

    model.<key>                         the model's state dict, with the first rank's buffers
    optimizer.state.<name>.<key>        as `optim_state_dict` gives them,
    optimizer.param_groups.<n>.<key>    so that DCP can load them into any model
    fsdp_flat                           (1, header): the version, and what DCP's flat keys would lose
    ranks.<rank>                        (own,): that rank's unsharded state, random numbers and `extra`
"""

import collections
import io
import os
import pickle
import random
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._base.collector import collector_paused
from .._comm import Group, group_for
from .._comm.outcomes import together
from .._storage.flat_param import FlatParamHandle, params_of
from . import _torch
from .blocks import whole_shape
from .names import Names
from .optimizer import State
from .piece_tensor import PieceTensor
from .ranks import from_first, groups_of, spans_world
from .state_dict import get_model_state_dict, optimizer_state, set_model_state_dict, set_state_dict
from .values import Form, Kind, as_owned_value, as_value

VERSION = 1


@collector_paused()
def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, extra: Any = None
) -> None:
    """Save a sharded checkpoint in place of the one in `folder`. All ranks of the model must call it.

    Until it is complete the earlier one stays whole, even if the job is killed.

    Args:
        folder: A folder that all ranks share. Files that this function did not write are left alone.
        model: A wrapper, or any module that holds wrappers.
        optimizer: The model's optimizer, if its state should be saved.
        extra: This rank's own, such as a step number and a scheduler's state dict: anything that
            `torch.load(weights_only=True)` reads.
    """
    from . import files  # slow to import

    folder, names = Path(folder), _names(model, optimizer)
    group = _group_of(names)
    weights = get_model_state_dict(model)
    optimizer_part = None if optimizer is None else optimizer_state(names, optimizer, Form(Kind.PIECES))
    # All else in the state dict, such as BatchNorm's statistics, may differ between ranks.
    unsharded = {key: value for key, value in weights.items() if _is_own(names, key, value)}
    states = optimizer_part["state"] if optimizer_part else {}
    ignored = {name: states[name] for name in unsharded if name in states}  # their gradients are not averaged
    own = {"model": unsharded, "optimizer": ignored, "random": _random_state(names), "extra": extra}
    header = {
        "ranks": group.size,
        "own_keys": list(unsharded),
        "module_versions": dict(getattr(weights, "_metadata", {})),
        "optimizer": optimizer_part and _without_tensors(optimizer_part),
        "optimizer_options": list(getattr(optimizer, "defaults", ())),
    }
    for name in ignored if group.rank else ():
        del states[name]
    state: dict[str, Any] = {
        "model": {k: v for k, v in weights.items() if group.rank == 0 or k not in unsharded},
        "optimizer": optimizer_part or {},
        # In tuples, which DCP does not take apart.
        "ranks": {group.rank: (own,)},
        **({files.HEADER: (VERSION, header)} if group.rank == 0 else {}),
    }
    said = group.channel.agree("named the checkpoint's folder", value=folder.name).values
    if len(said) > 1:
        raise ValueError(f"All ranks must save to one folder, but they named {sorted(said)}.")
    with together([group], "checked what it gave to save_checkpoint()"):
        _check_readable("extra", extra)
        _check_readable("The model's extra state", [v for v in unsharded.values() if not torch.is_tensor(v)])
        _check_readable("The optimizer's state", header)
    with together([group], "began save_checkpoint()"):
        name = "" if group.rank else files.begin(folder, shared=not spans_world(names.units))
    name = from_first([group], "named the checkpoint's subfolder", name)
    try:
        index = files.write(folder / name, state, group)
    except RuntimeError:
        files.discard(folder / name)
        raise
    with together([group], "finished save_checkpoint()"):
        if index is not None:
            files.commit(folder, name, index)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Resume from `save_checkpoint`, at any world size and wrapping. All ranks of the model must call it.

    It runs no code from the files. If they do not fit, all ranks raise and nothing changes.

    Returns:
        This rank's `extra`. A rank beyond the number that saved gets the `extra` and buffers of its
        rank modulo that number, and keeps its random-number state.

    Raises:
        FileNotFoundError: If no save to `folder` has been completed.
    """
    from . import files, reading  # slow to import

    folder, names = Path(folder), _names(model, optimizer)
    group = _group_of(names)
    with together([group], "read the files for load_checkpoint()"):
        index = files.read_index(folder)
        version, header = reading.read(folder, index, {files.HEADER: None})[files.HEADER]
        _check_header(folder, version, header, optimizer)
        own_key, own_keys = f"ranks.{group.rank % header['ranks']}", set(header["own_keys"])
        paths = {
            key: path
            for key, path in index.planner_data.items()
            if hasattr(index.state_dict_metadata[key], "size") and _is_read(path, own_keys, optimizer)
        }
        staging = _Staging(names)
        targets = {key: staging.target(path, index.state_dict_metadata[key]) for key, path in paths.items()}
        values = reading.read(folder, index, {**targets, own_key: None})
        (own,) = values[own_key]
    weights: Any = collections.OrderedDict(own["model"])
    weights._metadata = header["module_versions"]
    for key, path in paths.items():
        (weights if path[0] == "model" else header["optimizer"]["state"][path[2]])[path[-1]] = values[key]
    if optimizer is None:
        set_model_state_dict(model, weights)
    else:
        header["optimizer"]["state"].update(own["optimizer"])
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=header["optimizer"])
    if group.rank < header["ranks"]:
        _set_random_state(names, own["random"])
    return own["extra"]


class _Staging:
    """Memory to read into, apart from the model's, so that a damaged file changes nothing."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._shards: dict[tuple[FlatParamHandle, Any, torch.dtype], list[torch.Tensor]] = {}
        self._tied: dict[Any, torch.Tensor] = {}

    def target(self, path: tuple[str, ...], saved: Any) -> torch.Tensor:
        name, key = (path[1], None) if path[0] == "model" else path[2:]
        place, dtype = self._names.place(self._names.canonical(name) or ""), saved.properties.dtype
        if place is not None and saved.size:
            handle, number, owner = place
            if key is not None and owner is not None:
                return as_owned_value(handle, owner, saved.size, dtype, None)
            if saved.size == whole_shape(handle, number):
                piece, device = handle.cut.own.pieces[number], handle.params[0].device
                if key is None or handle.use_orig_params:
                    slot = handle, number, key, dtype
                    if slot not in self._tied:
                        self._tied[slot] = torch.empty(piece.shape, dtype=dtype, device=device)
                    return as_value(handle, number, self._tied[slot])
                # A flat parameter's state, which the optimizer can then take as it is.
                if (handle, key, dtype) not in self._shards:
                    shard = torch.zeros(handle.cut.own.numel, dtype=dtype, device=device)
                    self._shards[handle, key, dtype] = handle.cut.own.views(shard)
                return as_value(handle, number, self._shards[handle, key, dtype][number])
        return torch.empty(saved.size, dtype=dtype, device="cpu")


def _names(model: nn.Module, optimizer: Any) -> Names:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be one optimizer or None, not a {type(optimizer).__name__}.")
    names = Names(model, optimizer)
    params = [] if optimizer is None else params_of(optimizer)
    foreign = sum(not names.of(param) for param in params)
    if params and foreign == len(params):
        raise ValueError("None of the optimizer's parameters is the model's. Pass the model that it trains.")
    if foreign:
        warnings.warn(
            f"{foreign} of the optimizer's parameters are not the model's, so the checkpoint has neither "
            "them nor their state. To include them, pass a module that holds them all.",
            stacklevel=3,
        )
    return names


def _check_header(folder: Path, version: int, header: dict[str, Any], optimizer: Optimizer | None) -> None:
    if version != VERSION:
        raise ValueError(f"The checkpoint in {folder} has format {version}. Upgrade fsdp_flat to read it.")
    if optimizer is not None and header["optimizer"] is None:
        raise ValueError(f"The checkpoint in {folder} has no optimizer state. Load it without an optimizer.")
    saved, wanted = set(header.get("optimizer_options", ())), set(getattr(optimizer, "defaults", ()))
    if saved - wanted and wanted - saved:  # another release of one class only adds options
        raise ValueError(
            f"The checkpoint in {folder} is of another kind of optimizer, which has {sorted(saved - wanted)} "
            f"and not {sorted(wanted - saved)}. Build that kind, or load without an optimizer."
        )


def _is_read(path: tuple[Any, ...], own_keys: set[str], optimizer: Optimizer | None) -> bool:
    """Whether a tensor is loaded from its own key, and not from the header or a rank's entry."""
    match path:
        case ("model", name, *_):
            return name not in own_keys
        case ("optimizer", "state", name, _):
            return optimizer is not None and name not in own_keys
    return False


def _group_of(names: Names) -> Group:
    """One group of all ranks that hold the model."""
    if not names.units:
        raise TypeError(
            "model must be a FullyShardedDataParallel, or hold one. A plain model can load the folder with "
            "torch.distributed.checkpoint.load."
        )
    if spans_world(names.units):
        return group_for(dist.group.WORLD, names.units[0].topology.device)
    groups = [group for group in groups_of(names.units) if group.size > 1]
    if len(groups) > 1:
        raise NotImplementedError(
            "This model lies on several process groups, but not on all ranks, so no one group can save it. "
            "Use get_state_dict and torch.distributed.checkpoint."
        )
    return groups[0] if groups else names.units[0].topology.group


def _is_own(names: Names, key: str, value: Any) -> bool:
    return not (isinstance(value, PieceTensor) or _torch.is_foreign(value) or names.place(key))


def _without_tensors(state: State) -> State:
    outline = {
        name: {key: None if isinstance(value, torch.Tensor) else value for key, value in each.items()}
        if isinstance(each, Mapping)
        else each
        for name, each in state["state"].items()
    }
    return {"state": outline, "param_groups": state["param_groups"]}


def _check_readable(what: str, value: Any) -> None:
    """Better now than when the run is to be resumed."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{what} holds something that torch.load(weights_only=True) cannot read back. Use tensors, "
            f"numbers, strings, lists and dicts, or torch.serialization.add_safe_globals. ({error})"
        ) from None


def _random_state(names: Names) -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    device = names.units[0].topology.device
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        kind, keys, *rest = numpy_random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    return state


def _set_random_state(names: Names, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    device = names.units[0].topology.device
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
