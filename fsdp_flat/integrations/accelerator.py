"""An `Accelerator` that shards the models that it prepares."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from .._features.clip import clip_grad_norm
from .plain_view import overriding
from .tensor_files import load_file
from .training import (
    load_optimizer_state,
    shard_once,
    sharded_scaler,
    whole_model_state,
    whole_optimizer_state,
)


class ShardedAccelerator(Accelerator):
    """Use it in place of `Accelerator`. Its checkpoints are those of an unsharded run.

    Args:
        fsdp_options: Those of `FullyShardedDataParallel`. `auto_wrap_policy` is `"auto"` unless given.
    """

    scaler: Any

    def __init__(self, *args: Any, fsdp_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.distributed_type in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            raise ValueError(
                f"Accelerate is configured for {self.distributed_type.value}, which would shard the model a "
                "second time. Configure it for plain multi-GPU or multi-CPU training."
            )
        self.fsdp_options = dict(fsdp_options or {})
        self.scaler = sharded_scaler(self.scaler, self.device)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Shard the model, unless it is a wrapper already. All ranks must call it."""
        wrapper = shard_once(model, self.device, self.fsdp_options)
        # In evaluation mode Accelerate adds autocast and compilation, but not DistributedDataParallel.
        return super().prepare_model(wrapper, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> Any:
        """Its state stays where its parameters' pieces are."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        """Clip by the norm over all ranks, and return it. All ranks must call it."""
        # Accelerate's own would take a norm of order 0 past torch's `get_total_norm`, on this rank alone.
        self.unscale_gradients()
        return clip_grad_norm(parameters, float(max_norm), float(norm_type))

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The plain model's state dict on the ranks that save, else {}. All ranks must call it."""
        each_node = self.project_configuration.save_on_each_node
        return whole_model_state(model, self.is_local_main_process if each_node else self.is_main_process)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """All ranks must call it. They return when the folder is whole."""
        with self._optimizers_whole():
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """All ranks must call it. The state may come from any number of ranks."""
        kwargs.setdefault("map_location", "cpu")  # the whole state need not fit a device
        with self._optimizers_whole(), self.register_load_state_pre_hook(self._load_own_bytes):
            super().load_state(*args, **kwargs)

    def _optimizers_whole(self) -> contextlib.ExitStack:
        """Have the optimizers speak in the plain model's state dicts."""
        stack, models = contextlib.ExitStack(), nn.ModuleList(self._models)
        rank0_only = not self.project_configuration.save_on_each_node

        def adapt(prepared: AcceleratedOptimizer) -> None:
            inner = prepared.optimizer
            for name, method in (
                ("state_dict", lambda: whole_optimizer_state(models, inner, rank0_only)),
                ("load_state_dict", lambda state: load_optimizer_state(models, inner, state)),
            ):
                stack.enter_context(overriding(prepared, name, method))

        for prepared in self._optimizers:
            adapt(prepared)
        return stack

    def _load_own_bytes(self, models: list[nn.Module], folder: str) -> None:
        """Accelerate would gather each model on every rank. It skips those that a hook has removed."""
        files = [Path(folder, f"model{f'_{i}' if i else ''}.safetensors") for i in range(len(models))]
        if all(file.is_file() for file in files):
            for model, file in zip(models, files, strict=True):
                load_file(model, file)
            models.clear()
