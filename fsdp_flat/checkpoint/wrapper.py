"""The wrapper's methods for state dicts. They check arguments and delegate."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._runtime.operations import operation
from .._runtime.unit import WRAPPED, UnitModule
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
from . import inner_modules, loading, optimizer, optimizer_loading, raw_state, scattering, settings
from .model import SAVING, flat_entries, take_state_dict
from .names import Names
from .values import Kind

OptimInput = list[dict[str, Any]] | Iterable[nn.Parameter] | None
# torch leaves out of names any child that is a value here. It looks up the keys in the wrapped module,
# where the wrapper's own attributes would otherwise hide children of these names.
_FQN_MODIFIERS = dict.fromkeys(["", "module", "params", "rank", "transport"], WRAPPED)


class CheckpointMethods(UnitModule):
    def _enable_state_dicts(self) -> None:
        raw_state.install()
        inner_modules.install(self._unit, self._unit.module)

    # The model

    @operation("state_dict()")
    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The state dict, in the form that `state_dict_type` has set. All ranks must call it."""
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)

        def collect() -> Any:
            state: Any = destination
            if state is None:
                state = collections.OrderedDict()
                vars(state)["_metadata"] = collections.OrderedDict()
            if SAVING[self].kind is Kind.FLAT:
                state.update({prefix + key: value for key, value in flat_entries(self._unit).items()})
            state = self._fsdp_wrapped_module.state_dict(
                destination=state, prefix=prefix, keep_vars=keep_vars
            )
            for hook in self._state_dict_hooks.values():
                replaced = hook(self, state, prefix, {"version": self._version})
                state = state if replaced is None else replaced
            return state

        if self in SAVING:
            return collect()
        return take_state_dict(self, settings.model_form(self), destination, collect)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load whole or sharded values. All ranks must call it, and an error on one changes none.

        With `assign`, buffers become the given tensors. Sharded parameters are still copied into.
        """
        return loading.load_as_set(self, state_dict, strict, assign)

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
        units = settings.units_of(module)
        before = settings.of_unit(units[0]) if units else settings.of(module)
        settings.CHOSEN.update(dict.fromkeys(units, chosen))
        return before

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> StateDictSettings:
        """The settings of the wrappers in `module`, which must all have the same."""
        return settings.of(module)

    @staticmethod
    @contextlib.contextmanager
    def state_dict_type(
        module: nn.Module,
        state_dict_type: StateDictType,
        state_dict_config: StateDictConfig | None = None,
        optim_state_dict_config: OptimStateDictConfig | None = None,
    ) -> Iterator[None]:
        """`set_state_dict_type` for the length of a `with` block."""
        before = {unit: settings.of_unit(unit) for unit in settings.units_of(module)}
        CheckpointMethods.set_state_dict_type(
            module, state_dict_type, state_dict_config, optim_state_dict_config
        )
        try:
            yield
        finally:
            settings.CHOSEN.update(before)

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
        config = settings.of(model).optim_state_dict_config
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
        scatter = getattr(settings.of(model).optim_state_dict_config, "rank0_only", False)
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


def _names(model: nn.Module, optim: Optimizer | None, group: dist.ProcessGroup | None) -> Names:
    raw_state.prepare(optim)
    names = Names(model, optim)
    if group is not None:
        given = set(dist.get_process_group_ranks(group))
        for sharing, unit in {unit.topology.shards.group: unit for unit in names.units}.items():
            if not given.issuperset(map(sharing.global_rank, range(sharing.size))):
                raise ValueError(
                    f"group must hold all ranks that shard {unit.label}, not only {sorted(given)}."
                )
    return names


@operation("optim_state_dict()")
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
    return optimizer.named_state(names, groups, raw, settings.form_for(config, model))


@operation("optim_state_dict_to_load()")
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
