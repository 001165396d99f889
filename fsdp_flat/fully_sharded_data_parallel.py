"""`FullyShardedDataParallel`, the wrapper. It checks arguments and delegates."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from . import _patches
from ._comm import HookTransport
from ._construction import construction
from ._construction.survey import FLAT_PARAM
from ._features import clip, summon
from ._features.residency import ResidencyMethods, resharded
from ._params import kept_views, overrides
from ._params.place import COPY_REFUSAL
from ._runtime.call import call
from ._runtime.unit import WRAPPED, Unit, handles_of, units_in, wrappers_in
from ._storage.flat_param import FlatParameter, FlatParamHandle
from .api import (
    BackwardPrefetch,
    CPUOffload,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    LocalOptimStateDictConfig,
    LocalStateDictConfig,
    MixedPrecision,
    OptimStateDictConfig,
    OptimStateKeyType,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    ShardingStrategy,
    StateDictConfig,
    StateDictSettings,
    StateDictType,
)
from .checkpoint.wrapper import CheckpointMethods
from .errors import ShardedError
from .integrations import model_methods
from .optim import fit
from .wrap import CustomPolicy, ModuleWrapPolicy

# Scripts import all of these from FSDP1's module of this name.
__all__ = [
    "FLAT_PARAM",
    "FSDP_PREFIX",
    "FSDP_WRAPPED_MODULE",
    "BackwardPrefetch",
    "CPUOffload",
    "CustomPolicy",
    "FlatParamHandle",
    "FlatParameter",
    "FullOptimStateDictConfig",
    "FullStateDictConfig",
    "FullyShardedDataParallel",
    "LocalOptimStateDictConfig",
    "LocalStateDictConfig",
    "MixedPrecision",
    "ModuleWrapPolicy",
    "OptimStateDictConfig",
    "OptimStateKeyType",
    "ShardedOptimStateDictConfig",
    "ShardedStateDictConfig",
    "ShardingStrategy",
    "StateDictConfig",
    "StateDictSettings",
    "StateDictType",
]

FSDP_WRAPPED_MODULE = WRAPPED
FSDP_PREFIX = f"{WRAPPED}."


class FullyShardedDataParallel(CheckpointMethods, ResidencyMethods):
    """Shards a module's parameters, gradients and optimizer state over the ranks of a group.

    All ranks must construct it together, from the same model with the same options, and then make
    the same calls. If their initial weights differ, all get the first rank's.

    Args:
        module: The module to wrap. It is changed in place.
        process_group: The ranks to shard over; by default all. For hybrid sharding, a pair of
            groups: the one to shard over, and the one to replicate over.
        sharding_strategy: What is sharded, and when. The default is `FULL_SHARD`.
        cpu_offload: Whether shards and their gradients live on the CPU.
        auto_wrap_policy: Which submodules become units: `"auto"`, or a policy from `wrap`.
        backward_prefetch: When backward gathers the next unit. None waits until it is needed.
        mixed_precision: The dtypes to compute and to reduce in.
        ignored_modules: Modules to leave alone: neither sharded nor averaged.
        param_init_fn: Gives memory and values to a module on the meta device. The default calls
            `to_empty` and `reset_parameters`.
        device_id: Where to compute. By default, where the module is or the group's backend works.
        sync_module_states: Broadcast the first rank's parameters and buffers, even if they seem equal.
        forward_prefetch: Gather one more unit ahead in forward.
        limit_all_gathers: False gathers one more unit ahead in forward, too.
        use_orig_params: Show the optimizer each parameter's piece, instead of flat parameters.
        ignored_states: Parameters, or modules, to leave alone.
        device_mesh: In place of `process_group`: 1-D, or for hybrid sharding (replicate, shard).
        transport: `"auto"`, `"shm"`, `"p2p"` or `"collective"`. The default is the environment's
            `FSDP_FLAT_TRANSPORT`, or else `"auto"`.
    """

    process_group: dist.ProcessGroup | None
    rank: int
    world_size: int
    compute_device: torch.device
    transport: str
    sharding_strategy: ShardingStrategy
    cpu_offload: CPUOffload
    mixed_precision: MixedPrecision
    backward_prefetch: BackwardPrefetch | None
    forward_prefetch: bool
    limit_all_gathers: bool

    def __init__(
        self,
        module: nn.Module,
        process_group: dist.ProcessGroup | tuple[dist.ProcessGroup, dist.ProcessGroup] | None = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: CPUOffload | None = None,
        auto_wrap_policy: Any = None,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        mixed_precision: MixedPrecision | None = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        device_id: int | torch.device | None = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Iterable[nn.Parameter] | Iterable[nn.Module] | None = None,
        device_mesh: DeviceMesh | None = None,
        *,
        transport: str | None = None,
    ) -> None:
        arguments = {
            "process_group": process_group,
            "sharding_strategy": sharding_strategy,
            "cpu_offload": cpu_offload,
            "backward_prefetch": backward_prefetch,
            "mixed_precision": mixed_precision,
            "param_init_fn": param_init_fn,
            "device_id": device_id,
            "sync_module_states": sync_module_states,
            "forward_prefetch": forward_prefetch,
            "limit_all_gathers": limit_all_gathers,
            "use_orig_params": use_orig_params,
            "device_mesh": device_mesh,
            "transport": transport,
        }
        ignored = ignored_modules, ignored_states
        with kept_views.following_views(module):
            self._hold(construction.build(module, arguments, auto_wrap_policy, ignored, _inner_wrapper))
        _patches.install()
        fit.forget()

    def _hold(self, unit: Unit) -> None:
        super().__init__()
        options, group = unit.options, unit.topology.group
        vars(self).update(  # past `__setattr__`, which is slow and would let the module take them
            _unit=unit,
            training=unit.module.training,
            process_group=group.process_group,
            rank=group.rank,
            world_size=group.size,
            compute_device=unit.topology.device,
            transport=unit.topology.shards.name,
            sharding_strategy=options.sharding_strategy,
            cpu_offload=options.cpu_offload,
            mixed_precision=options.mixed_precision,
            backward_prefetch=options.backward_prefetch,
            forward_prefetch=options.forward_prefetch,
            limit_all_gathers=options.limit_all_gathers,
        )
        self._fsdp_wrapped_module = unit.module
        self._enable_state_dicts()
        if not all(handle.use_orig_params for handle in unit.family):
            overrides.install(self, overrides.named_parameters)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Gather the unit, run the module, and release the unit. All ranks must call it."""
        self._prepare_to_train()
        return call(self._unit, self._modules[WRAPPED], args, kwargs)  # type: ignore[arg-type]

    # The wrapper stands in for its module.

    @property
    def module(self) -> nn.Module:
        """The wrapped module, without any activation checkpointing wrapper around it."""
        wrapped = self._fsdp_wrapped_module
        return wrapped._modules.get("_checkpoint_wrapped_module") or wrapped

    @property
    def params(self) -> list[nn.Parameter]:
        """This rank's shard of each of the unit's flat parameters."""
        return [handle.flat_param for handle in self._unit.own]

    @property
    def _flat_param(self) -> nn.Parameter | None:
        return next(iter(self.params), None)

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name in modules:
            return modules[name]
        try:
            return super().__getattr__(name)
        except AttributeError:
            if WRAPPED not in modules or name.startswith("__"):
                raise
        found = getattr(modules[WRAPPED], name)
        if inspect.ismethod(found) and isinstance(found.__self__, nn.Module):
            return model_methods.adapt(self, name, found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute that is read from the wrapped module is set there too, where forward looks."""
        if name == FLAT_PARAM:
            raise ShardedError(
                "A flat parameter cannot be replaced, as torch.export and torch.func.functional_call would. "
                "Load the sharded model's state_dict() into one that is not wrapped, and use that."
            )
        modules = vars(self).get("_modules", {})
        wrapped = modules.get(WRAPPED)
        own = wrapped is None or name in vars(self) or name in modules or hasattr(type(self), name)
        # A method stays here, because its replacement usually calls the one that it read from here.
        if own or not hasattr(wrapped, name) or inspect.ismethod(getattr(wrapped, name)):
            super().__setattr__(name, value)
        else:
            setattr(wrapped, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._fsdp_wrapped_module[key]  # type: ignore[index]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardedError(COPY_REFUSAL)

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[Any]:
        """As in any module, but the wrapper adds no level to names, nor so to those of parameters."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, module in self._modules.items():
                if module is not None:
                    inner = prefix if name == WRAPPED else f"{prefix}.{name}".lstrip(".")
                    yield from module.named_modules(memo, inner, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """The wrapped module, under a name that `named_parameters` leaves out."""
        return model_methods.guarding_names(self, super().named_children())

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if any(handle.bound for handle in self._unit.handles):
            raise RuntimeError(
                "A model cannot be cast or moved during forward, backward or summon_full_params, nor between "
                "unshard() and reshard()."
            )
        self._unit.buffers.restore()
        return super()._apply(*args, **kwargs)  # the next forward takes the new tensors as its shards

    # Units

    @staticmethod
    def fsdp_modules(module: nn.Module, root_only: bool = False) -> list["FullyShardedDataParallel"]:
        """The wrappers in `module`, itself included. With `root_only`, those that are in no other."""
        found: list[Any] = wrappers_in(module)
        return [wrapper for wrapper in found if wrapper._unit.is_root or not root_only]

    def check_is_root(self) -> bool:
        """Whether no other wrapper holds this one."""
        return self._unit.is_root

    @staticmethod
    @contextlib.contextmanager
    def summon_full_params(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> Iterator[None]:
        """Show whole parameters, in full precision and under their own names. All ranks must enter.

        Args:
            module: A wrapper, or any module that holds wrappers.
            recurse: Summon the units inside the outermost ones too.
            writeback: Keep edits. Each rank keeps those that fall in its shard.
            rank0_only: Leave the other ranks sharded. Needs `writeback=False`.
            offload_to_cpu: Put the whole parameters on the CPU.
            with_grads: Show whole gradients too.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"summon_full_params takes the model as `module`, not {module!r}.")
        units = units_in(module)
        if not recurse:
            inner = {child for unit in units for child in unit.children}
            units = [unit for unit in units if unit not in inner]
        with resharded(module), summon.summon(units, writeback, rank0_only, offload_to_cpu, with_grads):
            yield

    def apply(self, fn: Callable[[nn.Module], None]) -> "FullyShardedDataParallel":
        """Call `fn` on every module, with whole parameters, a unit at a time. All ranks must call it."""
        with resharded(self), summon.summon([self._unit], align_replicas=True, call="apply"):
            return super().apply(fn)

    # Gradients

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate whole gradients on each rank. The next backward outside averages them."""
        self._require_root("no_sync", RuntimeError)
        gradients = [handle.gradient for handle in handles_of(units_in(self)) if handle.gradient.sync]

        def set_sync(sync: bool) -> None:
            for gradient in gradients:
                gradient.sync = sync

        try:
            set_sync(False)
            yield
            set_sync(True)
        except BaseException:  # and not `finally`, which Ctrl-C could cut short
            set_sync(True)
            raise

    def clip_grad_norm_(self, max_norm: float | int, norm_type: float | int = 2.0) -> torch.Tensor:
        """Clip by the norm of all ranks' gradients, and return that norm. All ranks must call it."""
        self._require_root("clip_grad_norm_", RuntimeError)
        summon.check_at_rest(self._unit.family, "clip_grad_norm_")
        for handle in self._unit.family:
            summon.check_sharded(handle, "clip_grad_norm_", ValueError)
        return clip.clip_grad_norm(clip.parameters_of(self), float(max_norm), float(norm_type))

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Average gradients with `hook(state, whole, shard)`, or under NO_SHARD `hook(state, grad)`."""
        self._require_root("register_comm_hook", AssertionError)
        if not callable(hook):
            raise ValueError(f"hook must be callable, not {hook!r}.")
        handles = handles_of(units_in(self))
        if any(handle.options.hybrid for handle in handles):
            raise AssertionError("A communication hook cannot be used with hybrid sharding.")
        if any(isinstance(handle.gradient.shards, HookTransport) for handle in handles):
            raise AssertionError("A communication hook is already registered.")
        transports: dict[Any, HookTransport] = {}
        for handle in handles:
            group, pool = handle.topology.group, handle.transport.pool
            sharded = handle.options.sharding_strategy is not ShardingStrategy.NO_SHARD
            hooked = transports.setdefault(
                (group, pool, sharded), HookTransport(group, pool, hook, state, sharded)
            )
            handle.gradient.shards, handle.gradient.replicas = hooked, None

    def _require_root(self, call: str, error: type[Exception]) -> None:
        if not self._unit.is_root:
            raise error(f"{call} must be called on the root wrapper, not on {self._unit.label}.")


def _inner_wrapper(unit: Unit) -> FullyShardedDataParallel:
    wrapper = FullyShardedDataParallel.__new__(FullyShardedDataParallel)
    wrapper._hold(unit)
    return wrapper
