"""What a checkpoint holds, and the ranks that it is taken from.

Its keys, which later versions must go on reading:

    model.<key>                         the model's state dict, with the first rank's buffers
    optimizer.state.<name>.<key>        as `optim_state_dict` gives them,
    optimizer.param_groups.<n>.<key>    so that DCP can load them into any model
    fsdp_flat                           (1, header): the version, and what DCP's flat keys would lose
    ranks.<rank>                        (own,): that rank's unsharded state, random numbers and `extra`
"""

import random
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from ..._comm import Group, group_for
from ..._storage.flat_param import params_of
from ..names import Names
from ..ranks import groups_of, spans_world

#: The key whose presence marks a checkpoint as written by `save_checkpoint`.
HEADER = "fsdp_flat"
VERSION = 1


def checked_names(model: nn.Module, optimizer: Any) -> Names:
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


def group_of(names: Names) -> Group:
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


def random_state(names: Names) -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    device = names.units[0].topology.device
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        array = sys.modules["numpy"].ndarray  # which `weights_only` does not read
        state["numpy"] = tree_map_only(array, array.tolist, numpy_random.get_state(legacy=False))
    return state


def set_random_state(names: Names, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    device = names.units[0].topology.device
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        try:
            numpy.random.set_state(state["numpy"])
        except ValueError as error:  # the program now uses another kind of generator
            warnings.warn(f"NumPy's random-number state was not restored: {error}", stacklevel=3)
