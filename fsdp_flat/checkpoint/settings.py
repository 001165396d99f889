"""`StateDictSettings`: checked when they are set, and resolved into a `Form` when they are used."""

from typing import Any

from .. import api
from .._runtime.unit import Unit
from ..api import StateDictSettings, StateDictType
from ..errors import ShardedError
from . import _torch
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


def model_form(settings: StateDictSettings, units: list[Unit]) -> Form:
    if options := _torch.running_options("_get_model_state_dict"):
        # torch's `get_state_dict` sets the form for its own FSDP only.
        if options.ignore_frozen_params and not all(unit.options.use_orig_params for unit in units):
            raise ShardedError(
                "torch's get_state_dict cannot tell which parts of a flat parameter are frozen. Use that of "
                "fsdp_flat.checkpoint, or wrap with use_orig_params=True."
            )
        if options.full_state_dict:
            alone = options.cpu_offload and not options.ignore_frozen_params  # whose keys it removes
            return form_for(api.FullStateDictConfig(options.cpu_offload, rank0_only=alone), units)
        if settings.state_dict_type is not StateDictType.SHARDED_STATE_DICT:
            return form_for(api.ShardedStateDictConfig(options.cpu_offload), units)
    if settings.state_dict_type is StateDictType.LOCAL_STATE_DICT:
        return Form(Kind.FLAT, settings.state_dict_config.offload_to_cpu)
    return form_for(settings.state_dict_config, units)


def form_for(config: api.StateDictConfig | api.OptimStateDictConfig, units: list[Unit]) -> Form:
    if isinstance(config, api.FullStateDictConfig | api.FullOptimStateDictConfig):
        return Form(Kind.WHOLE, config.offload_to_cpu, not config.rank0_only or is_first(groups_of(units)))
    # As in FSDP1, whoever wraps with a device mesh gets DTensors.
    rows = isinstance(config, api.ShardedStateDictConfig | api.ShardedOptimStateDictConfig) and (
        config._use_dtensor or any(unit.options.device_mesh is not None for unit in units)
    )
    return Form(Kind.ROWS if rows else Kind.PIECES, config.offload_to_cpu)
