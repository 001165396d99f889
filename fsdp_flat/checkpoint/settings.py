"""`StateDictSettings`: checked when they are set, and resolved into a `Form` when they are used."""

import weakref
from typing import Any

from torch import nn

from .. import api
from .._runtime.unit import Unit, handles_of, units_in
from ..api import StateDictSettings, StateDictType
from .names import handles_in, unit_around
from .ranks import groups_of, is_first
from .values import Form, Kind

_CONFIGS = {
    StateDictType.FULL_STATE_DICT: (api.FullStateDictConfig, api.FullOptimStateDictConfig),
    StateDictType.LOCAL_STATE_DICT: (api.LocalStateDictConfig, api.LocalOptimStateDictConfig),
    StateDictType.SHARDED_STATE_DICT: (api.ShardedStateDictConfig, api.ShardedOptimStateDictConfig),
}


def checked(state_dict_type: Any, config: Any = None, optim_config: Any = None) -> StateDictSettings:
    """Settings with defaults filled in."""
    kind = api.expect("state_dict_type", state_dict_type, StateDictType)
    given = {"state_dict_config": config, "optim_state_dict_config": optim_config}
    configs: list[Any] = []
    for (argument, value), expected in zip(given.items(), _CONFIGS[kind], strict=True):
        try:
            configs.append(expected() if value is None else api.expect(argument, value, expected))
        except TypeError as error:
            raise RuntimeError(f"For {kind.name}, {error}") from None  # FSDP1's exception type
    return StateDictSettings(kind, *configs)


_DEFAULT = checked(StateDictType.FULL_STATE_DICT)
#: What `set_state_dict_type` has chosen for each unit.
CHOSEN: "weakref.WeakKeyDictionary[Unit, StateDictSettings]" = weakref.WeakKeyDictionary()


def units_of(module: nn.Module) -> list[Unit]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(module).__name__}.")
    return units_in(module)


def of_unit(unit: Unit | None) -> StateDictSettings:
    return CHOSEN.get(unit, _DEFAULT) if unit else _DEFAULT


def of(module: nn.Module) -> StateDictSettings:
    """The settings of the units in `module`, or else of the one that it lies in."""
    first, *others = list(map(of_unit, units_of(module))) or [of_unit(unit_around(module))]
    for other in others:
        if other is not first and other != first:
            raise AssertionError(  # FSDP1's exception type
                f"The wrappers of a model must share their state dict settings, but one has {first} and "
                f"another {other}. Call set_state_dict_type on the whole model."
            )
    return first


def model_form(module: nn.Module) -> Form:
    settings = of(module)
    config = settings.state_dict_config
    if settings.state_dict_type is not StateDictType.LOCAL_STATE_DICT:
        return form_for(config, module)
    # A flat parameter is the wrapper's, so a module inside a unit gives its own parameters' pieces.
    whole_units = set(handles_in(module)) <= set(handles_of(units_in(module)))
    return Form(Kind.FLAT if whole_units else Kind.PIECES, config.offload_to_cpu)


def form_for(config: api.StateDictConfig | api.OptimStateDictConfig, module: nn.Module) -> Form:
    if isinstance(config, api.FullStateDictConfig | api.FullOptimStateDictConfig):
        kept = not config.rank0_only or is_first(groups_of(_units_at(module)))
        return Form(Kind.WHOLE, config.offload_to_cpu, kept)
    if isinstance(config, api.ShardedStateDictConfig | api.ShardedOptimStateDictConfig):
        # As in FSDP1, whoever wraps with a device mesh gets DTensors.
        on_mesh = any(unit.options.device_mesh is not None for unit in _units_at(module))
        return Form(Kind.DTENSORS if config._use_dtensor or on_mesh else Kind.ROWS, config.offload_to_cpu)
    return Form(Kind.PIECES, config.offload_to_cpu)


def _units_at(module: nn.Module) -> list[Unit]:
    return list(filter(None, [unit_around(module), *units_in(module)]))
