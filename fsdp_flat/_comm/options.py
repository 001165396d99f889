"""The constructor's arguments, checked and resolved into one value for each unit."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import api
from ..api import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from . import TRANSPORTS

HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)
RESHARDING = (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD)
_FLAGS = ("sync_module_states", "forward_prefetch", "limit_all_gathers", "use_orig_params")


@dataclass(frozen=True)
class Options:
    process_group: dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup] | None
    device_mesh: DeviceMesh | None
    device_id: torch.device | None
    param_init_fn: Callable[[nn.Module], Any] | None
    sharding_strategy: ShardingStrategy
    cpu_offload: CPUOffload
    mixed_precision: MixedPrecision
    backward_prefetch: BackwardPrefetch | None
    sync_module_states: bool
    forward_prefetch: bool
    limit_all_gathers: bool
    use_orig_params: bool
    transport: str
    full_precision_in_eval: bool
    #: For a module that mixed precision leaves out: inputs are cast up, and outputs back down.
    precision_island: bool = False

    @classmethod
    def resolve(cls, given: dict[str, Any]) -> "Options":
        """Check the constructor's arguments, apart from its groups. Every error names the argument."""
        given = dict(given)
        for name in _FLAGS:
            if given[name] not in (True, False, None):
                raise TypeError(f"{name} must be True or False, not {given[name]!r}.")
            given[name] = bool(given[name])
        for name, kind, default in (
            ("sharding_strategy", ShardingStrategy, ShardingStrategy.FULL_SHARD),
            ("cpu_offload", CPUOffload, CPUOffload()),
            ("mixed_precision", MixedPrecision, MixedPrecision()),
            ("backward_prefetch", BackwardPrefetch, None),
        ):
            given[name] = default if given[name] is None else api.expect(name, given[name], kind)
        if given["param_init_fn"] is not None and not callable(given["param_init_fn"]):
            raise ValueError(f"param_init_fn must be callable, not {given['param_init_fn']!r}.")
        given["device_id"] = resolve_device(given["device_id"])
        given["transport"] = _transport(given["transport"])
        options = cls(**given, full_precision_in_eval=os.environ.get("FSDP_USE_FULL_PREC_IN_EVAL") == "1")
        _check_precision(options.mixed_precision)
        return options

    @property
    def hybrid(self) -> bool:
        return self.sharding_strategy in HYBRID

    @property
    def reshards_after_forward(self) -> bool:
        return self.sharding_strategy in RESHARDING

    def for_unit(self, arguments: dict[str, Any], given: dict[str, Any], full_precision: bool) -> "Options":
        """The options of an inner unit, for which a policy has `given` its version of these `arguments`."""
        if unknown := given.keys() - arguments.keys():
            raise TypeError(
                f"auto_wrap_policy cannot set {sorted(unknown)} for a unit, only {sorted(arguments)}."
            )
        options = (
            self if all(given[key] is value for key, value in arguments.items()) else self.resolve(given)
        )
        if full_precision:
            return replace(options, mixed_precision=MixedPrecision(), precision_island=True)
        return options

    def shared(self) -> dict[str, object]:
        """The options that all ranks must give alike."""
        local = ("process_group", "device_mesh", "device_id", "param_init_fn")
        return {name: value for name, value in vars(self).items() if name not in local}

    def check_groups(self) -> None:
        """The one check that needs ranks, and that a plan therefore leaves out."""
        group, mesh, strategy = self.process_group, self.device_mesh, self.sharding_strategy.name
        if group is None and not dist.is_initialized():
            raise ValueError(
                "There is no default process_group. Call torch.distributed.init_process_group before "
                "wrapping a model, and start the script with torchrun."
            )
        if mesh is not None:
            if not isinstance(mesh, DeviceMesh):
                raise TypeError(f"device_mesh must be a DeviceMesh, not {mesh!r}.")
            if group is not None:
                raise ValueError("Pass process_group or device_mesh, not both.")
            if mesh.ndim != 1 + self.hybrid:
                raise ValueError(
                    f"{strategy} needs a {1 + self.hybrid}-D device_mesh, not a {mesh.ndim}-D one."
                )
        elif group is not None:
            groups = group if isinstance(group, tuple) else (group,)
            if len(groups) != 1 + self.hybrid or not all(isinstance(g, dist.ProcessGroup) for g in groups):
                wanted = (
                    "a pair of process groups, to shard and to replicate over," if self.hybrid else "a group"
                )
                raise ValueError(
                    f"For {strategy}, process_group must be {wanted} with this rank in it: {group!r}."
                )


def resolve_device(device_id: Any) -> torch.device | None:
    if device_id is None:
        return None
    try:
        device = torch.device(device_id)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"device_id={device_id!r} is not a device of this machine: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if (
        accelerator is None
        or device.type != accelerator.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise ValueError(f"device_id={device_id!r} is not a device that this machine can compute on.")
    return torch.device(
        device.type, torch.accelerator.current_device_index() if device.index is None else device.index
    )


def _transport(given: Any) -> str:
    source = "FSDP_FLAT_TRANSPORT" if given is None else "transport"
    name = (os.environ.get(source) or "auto") if given is None else given
    if name not in TRANSPORTS:
        raise ValueError(f"{source} must be one of {', '.join(TRANSPORTS)}, not {name!r}.")
    return name


def _check_precision(precision: MixedPrecision) -> None:
    for name in "param_dtype", "reduce_dtype", "buffer_dtype":
        dtype = getattr(precision, name)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(
                f"mixed_precision.{name} must be a floating-point torch.dtype or None, not {dtype!r}."
            )
    classes = precision._module_classes_to_ignore
    if not isinstance(classes, Iterable) or not all(isinstance(each, type) for each in classes):
        raise TypeError(f"mixed_precision._module_classes_to_ignore must list classes, not {classes!r}.")


def resolve_ignored(ignored_modules: Any, ignored_states: Any) -> tuple[set[nn.Module], set[nn.Parameter]]:
    """The modules and the parameters to leave alone, with all that is inside those modules."""
    if ignored_modules is not None and ignored_states is not None:
        raise ValueError("Pass ignored_modules or ignored_states, not both.")
    name, given = (
        ("ignored_modules", ignored_modules) if ignored_states is None else ("ignored_states", ignored_states)
    )
    if given is not None and (not isinstance(given, Iterable) or isinstance(given, torch.Tensor)):
        raise TypeError(f"{name} must be an iterable, such as a list, not {type(given).__name__}.")
    items = [] if given is None else list(given)
    if all(isinstance(item, nn.Module) for item in items):
        modules = {module for item in items for module in item.modules()}
        return modules, {param for item in items for param in item.parameters()}
    if ignored_states is not None and all(isinstance(item, nn.Parameter) for item in items):
        return set(), set(items)
    kinds = sorted({type(item).__name__ for item in items})
    wanted = "modules" if ignored_states is None else "either modules or parameters"
    raise ValueError(f"{name} must hold {wanted}, but holds {', '.join(kinds)}.")
