"""The wrapper's methods for state dicts. They check arguments and delegate."""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._runtime.unit import WRAPPED, UnitModule, units_in, wrappers_in
from .._storage.flat_param import handle_of
from ..api import (
    FullOptimStateDictConfig,
    OptimStateDictConfig,
    OptimStateKeyType,
    ShardedOptimStateDictConfig,
    StateDictConfig,
    StateDictSettings,
    StateDictType,
    expect,
)
from . import _torch, hooks, loading, optimizer, optimizer_loading, scattering, settings
from .model import SAVING, flat_entries, saving
from .names import Names
from .values import Kind

OptimInput = list[dict[str, Any]] | Iterable[nn.Parameter] | None
# The first only marks the level as one to leave out. A child with another hides behind our attribute.
_FQN_MODIFIERS = dict.fromkeys(["", "module", "params", "rank", "transport"], WRAPPED)


class CheckpointMethods(UnitModule):
    def __init__(self) -> None:
        super().__init__()
        self._state_dict_settings = settings.checked(StateDictType.FULL_STATE_DICT)
        hooks.install(_load)

    # The model

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The state dict, in the form that `state_dict_type` has set. All ranks must call it."""
        if destination is None:
            destination = collections.OrderedDict()
            destination._metadata = collections.OrderedDict()
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        with contextlib.ExitStack() as stack:
            if self._unit not in SAVING:
                units = units_in(self)
                form = settings.model_form(_settings_of(self), units)
                stack.enter_context(saving(units, form, destination))
            form = SAVING[self._unit]
            if not form.kept:
                return destination
            if form.kind is Kind.FLAT:
                destination.update({prefix + key: value for key, value in flat_entries(self._unit).items()})
            result = self._fsdp_wrapped_module.state_dict(
                destination=destination, prefix=prefix, keep_vars=keep_vars
            )
            for hook in self._state_dict_hooks.values():
                replaced = hook(self, result, prefix, {"version": self._version})
                result = result if replaced is None else replaced
        return result

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load whole or sharded values. All ranks must call it, and an error on one changes none.

        With `assign`, buffers become the given tensors. Sharded parameters are still copied into.
        """
        return _load(self, state_dict, strict, assign)

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells torch's `get_state_dict` that names skip the wrapped module."""
        return _FQN_MODIFIERS

    # Settings

    @staticmethod
    def set_state_dict_type(
        module: nn.Module,
        state_dict_type: StateDictType,
        state_dict_config: StateDictConfig | None = None,
        optim_state_dict_config: OptimStateDictConfig | None = None,
    ) -> StateDictSettings:
        """Choose the form of state dicts for all wrappers in `module`. Returns the settings before."""
        chosen = settings.checked(state_dict_type, state_dict_config, optim_state_dict_config)
        wrappers = _wrappers(module)
        before = wrappers[0]._state_dict_settings if wrappers else _settings_of(module)
        for wrapper in wrappers:
            wrapper._state_dict_settings = chosen
        return before

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> StateDictSettings:
        """The settings of the wrappers in `module`, which must all have the same."""
        return _settings_of(module)

    @staticmethod
    @contextlib.contextmanager
    def state_dict_type(
        module: nn.Module,
        state_dict_type: StateDictType,
        state_dict_config: StateDictConfig | None = None,
        optim_state_dict_config: OptimStateDictConfig | None = None,
    ) -> Iterator[None]:
        """`set_state_dict_type` for the length of a `with` block."""
        before = {wrapper: wrapper._state_dict_settings for wrapper in _wrappers(module)}
        CheckpointMethods.set_state_dict_type(
            module, state_dict_type, state_dict_config, optim_state_dict_config
        )
        try:
            yield
        finally:
            for wrapper, each in before.items():
                wrapper._state_dict_settings = each

    # The optimizer

    @staticmethod
    def optim_state_dict(
        model: nn.Module,
        optim: Optimizer,
        optim_state_dict: dict[str, Any] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """The optimizer's state by parameter name, in the form that is set. All ranks must call it.

        Args:
            model: A wrapper, or any module that holds wrappers. Other parameters are skipped.
            optim: The optimizer.
            optim_state_dict: What to convert, if not `optim.state_dict()`.
            group: The ranks that make the call. Each unit knows its own, which must be among them.
        """
        config = _settings_of(model).optim_state_dict_config
        return _gather(model, optim, config, group, raw=optim_state_dict)

    @staticmethod
    def optim_state_dict_to_load(
        model: nn.Module,
        optim: Optimizer,
        optim_state_dict: dict[str, Any],
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """Turn state by parameter name into what `optim.load_state_dict` takes. All ranks must call it.

        Args:
            model: A wrapper, or any module that holds wrappers.
            optim: The optimizer.
            optim_state_dict: Whole or sharded. Under `rank0_only`, only rank 0's counts.
            is_named_optimizer: Key the result by `named_parameters()`, and not by position.
            load_directly: Load the result, too.
            group: As for `optim_state_dict`.
        """
        scatter = getattr(_settings_of(model).optim_state_dict_config, "rank0_only", False)
        keys = {param: name for name, param in model.named_parameters()} if is_named_optimizer else None
        loadable = _to_load(optim_state_dict, model, optim, None, scatter, group, keys)
        if load_directly:
            optim.load_state_dict(loadable)
        return loadable

    @staticmethod
    def full_optim_state_dict(
        model: nn.Module,
        optim: Optimizer,
        optim_input: OptimInput = None,
        rank0_only: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """`optim_state_dict` with whole tensors on the CPU, whatever is set. All ranks must call it."""
        return _gather(model, optim, FullOptimStateDictConfig(rank0_only=rank0_only), group, optim_input)

    @staticmethod
    def sharded_optim_state_dict(
        model: nn.Module, optim: Optimizer, group: dist.ProcessGroup | None = None
    ) -> dict[str, Any]:
        """`optim_state_dict` with sharded tensors, whatever is set. All ranks must call it."""
        return _gather(model, optim, ShardedOptimStateDictConfig(), group)

    @staticmethod
    def shard_full_optim_state_dict(
        full_optim_state_dict: dict[str, Any],
        model: nn.Module,
        optim_input: OptimInput = None,
        optim: Optimizer | None = None,
    ) -> dict[str, Any]:
        """`optim_state_dict_to_load` for whole state that every rank has. All ranks must call it."""
        return _to_load(full_optim_state_dict, model, optim, optim_input)

    @staticmethod
    def flatten_sharded_optim_state_dict(
        sharded_optim_state_dict: dict[str, Any], model: nn.Module, optim: Optimizer
    ) -> dict[str, Any]:
        """`optim_state_dict_to_load` for sharded state. All ranks must call it."""
        return _to_load(sharded_optim_state_dict, model, optim, None)

    @staticmethod
    def scatter_full_optim_state_dict(
        full_optim_state_dict: dict[str, Any] | None,
        model: nn.Module,
        optim_input: OptimInput = None,
        optim: Optimizer | None = None,
        group: Any | None = None,
    ) -> dict[str, Any]:
        """`optim_state_dict_to_load` for whole state that only rank 0 has. All ranks must call it."""
        return _to_load(full_optim_state_dict, model, optim, optim_input, True, group)

    @staticmethod
    def rekey_optim_state_dict(
        optim_state_dict: dict[str, Any],
        optim_state_key_type: OptimStateKeyType,
        model: nn.Module,
        optim_input: OptimInput = None,
        optim: Optimizer | None = None,
    ) -> dict[str, Any]:
        """Key state by name, or by position as the plain `model`'s optimizer does. It needs no other rank."""
        wanted = expect("optim_state_key_type", optim_state_key_type, OptimStateKeyType)
        groups = optimizer.param_groups(model, optim_input, optim)
        return optimizer_loading.rekey(optim_state_dict, wanted, model, groups)


def _wrappers(module: nn.Module) -> list[Any]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(module).__name__}.")
    return wrappers_in(module)


def _settings_of(module: nn.Module) -> StateDictSettings:
    found = [wrapper._state_dict_settings for wrapper in _wrappers(module)]
    for other in found[1:]:
        if other is not found[0] and other != found[0]:
            raise AssertionError(  # FSDP1's exception type
                f"The wrappers of a model must share their state dict settings, but one has {found[0]} and "
                f"another {other}. Call set_state_dict_type on the whole model."
            )
    return found[0] if found else settings.checked(StateDictType.FULL_STATE_DICT)


def _load(model: nn.Module, state_dict: Any, strict: bool, assign: bool) -> Any:
    flat = _settings_of(model).state_dict_type is StateDictType.LOCAL_STATE_DICT
    if options := _torch.running_options("_load_model_state_dict"):
        # torch's `set_state_dict` puts the model's own parameters in place of any that it was not given,
        flat, state_dict = False, copy.copy(state_dict)
        for key in [key for key, value in state_dict.items() if torch.is_tensor(value) and handle_of(value)]:
            del state_dict[key]
        names = Names(model)
        # and broadcasts no weight that lies in a flat parameter.
        if options.broadcast_from_rank0 and not all(handle.use_orig_params for handle in names.handles):
            state_dict = scattering.model_state(names, state_dict)
    return loading.load_state_dict(model, state_dict, strict, assign, flat)


def _names(model: nn.Module, optim: Optimizer | None, group: dist.ProcessGroup | None) -> Names:
    names = Names(model, optim)
    if group is not None:
        given = set(dist.get_process_group_ranks(group))
        for sharing, unit in {unit.topology.shards.group: unit for unit in names.units}.items():
            if not given.issuperset(map(sharing.global_rank, range(sharing.size))):
                raise ValueError(
                    f"group must hold all ranks that shard {unit.label}, not only {sorted(given)}."
                )
    return names


def _gather(
    model: nn.Module,
    optim: Optimizer,
    config: OptimStateDictConfig,
    group: dist.ProcessGroup | None,
    optim_input: OptimInput = None,
    raw: dict[str, Any] | None = None,
) -> dict[str, Any]:
    names, groups = _names(model, optim, group), optimizer.param_groups(model, optim_input, optim)
    raw = optim.state_dict() if raw is None else raw
    return optimizer.named_state(names, groups, raw, settings.form_for(config, names.units))


def _to_load(
    saved: Any,
    model: nn.Module,
    optim: Optimizer | None,
    optim_input: OptimInput,
    scatter: bool = False,
    group: dist.ProcessGroup | None = None,
    keys: Mapping[Any, str] | None = None,
) -> dict[str, Any]:
    names, groups = _names(model, optim, group), optimizer.param_groups(model, optim_input, optim)
    if scatter:
        saved = scattering.optimizer_state(names, saved)
    return optimizer_loading.to_load(names, groups, saved, optim, keys)
