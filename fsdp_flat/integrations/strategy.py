"""A Lightning strategy that shards the model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.strategies.fsdp import _move_torchmetrics_to_device
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from .training import (
    load_optimizer_state,
    shard_once,
    sharded_scaler,
    whole_model_state,
    whole_optimizer_state,
)


class ShardedStrategy(DDPStrategy):
    """Pass it as `Trainer(strategy=...)`. Its checkpoints are those of an unsharded run.

    It builds on `DDPStrategy` for launching and reducing, as Lightning refuses `FSDPStrategy` on the CPU.

    Args:
        fsdp_options: Those of `FullyShardedDataParallel`. `auto_wrap_policy` is `"auto"` unless given.
        kwargs: Those of `DDPStrategy` that set up the ranks, such as `timeout`.
    """

    def __init__(self, fsdp_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self._ddp_kwargs:
            raise TypeError(
                f"Unknown arguments {sorted(self._ddp_kwargs)}. The wrapper's go in fsdp_options."
            )
        if self._start_method != "popen":
            raise ValueError("The shards would end with the spawned ranks. Leave start_method at 'popen'.")
        self.fsdp_options = dict(fsdp_options or {})

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def setup(self, trainer: Trainer) -> None:
        module, precision, fitting = (
            self.lightning_module,
            self.precision_plugin,
            trainer.state.fn == TrainerFn.FITTING,
        )
        assert module is not None and self.accelerator is not None
        self.accelerator.setup(trainer)
        if fitting and self._layer_sync:
            self._layer_sync.apply(module)
        precision.convert_module(module)
        if module.automatic_optimization:
            self.model = shard_once(module, self.root_device, self.fsdp_options)
        else:
            self._shard_children(module)
        self.model_to_device()
        if isinstance(precision, MixedPrecision):
            precision.scaler = sharded_scaler(precision.scaler, self.root_device)
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _shard_children(self, module: LightningModule) -> None:
        """With manual optimization `training_step` steps, so it cannot run as a unit's forward."""
        for name, _ in module.named_parameters(recurse=False):
            raise ValueError(
                f"With manual optimization each child of the LightningModule is sharded, but `{name}` is in "
                "none. Move it into a module."
            )
        for name, child in module.named_children():
            if next(child.parameters(), None) is None:
                child.to(self.root_device)
            else:
                setattr(module, name, shard_once(child, self.root_device, self.fsdp_options))
        for buffer in module.buffers(recurse=False):
            buffer.data = buffer.data.to(self.root_device)

    def model_to_device(self) -> None:
        """Wrapping has placed parameters and buffers. This leaves `self.device` and the metrics."""
        assert self.lightning_module is not None
        _update_properties(self.lightning_module, device=self.root_device)
        _move_torchmetrics_to_device(self.lightning_module, self.root_device)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Accumulate in shards. Holding gradients back would cost each rank a whole model's memory."""
        yield

    def teardown(self) -> None:
        """The shards stay where they are, for the next call of a trainer."""
        assert self.accelerator is not None
        for part in self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io:
            if part is not None:
                part.teardown()

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return whole_model_state(self.model, self.is_global_zero)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        assert self.model is not None
        inner = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        return whole_optimizer_state(self.model, inner)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        self.model.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.model is not None
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            load_optimizer_state(self.model, optimizer, state)
