"""A `transformers.Trainer` that shards its model."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.utils.versions import require_version

from ..fully_sharded_data_parallel import FullyShardedDataParallel
from ..optim import WholeOptimizer
from ..optim.fit import needs_whole_tensors
from .model_methods import saves_adapters
from .plain_view import PlainView, overriding
from .pretrained import load_pretrained
from .tensor_files import load_file
from .training import (
    load_optimizer_state,
    shard_once,
    sharded_scaler,
    whole_model_state,
    whole_optimizer_state,
)


class ShardedTrainer(Trainer):
    """Use it in place of `Trainer`. Its checkpoints are those of an unsharded run.

    `model` may be a wrapper already. `trainer.model` is the module, and `trainer.sharded_model` its wrapper.

    Args:
        fsdp_options: Those of `FullyShardedDataParallel`. `auto_wrap_policy` is `"auto"` unless given.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, model: Any = None, *args: Any, fsdp_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        # 5.17, for one, calls `_save` on the writing rank alone, which cannot gather the weights.
        require_version("transformers>=5.27", "ShardedTrainer needs it: pip install --upgrade transformers")
        self.fsdp_options = dict(fsdp_options or {})
        self._flops_per_token: int | None = None
        if isinstance(model, FullyShardedDataParallel):
            # Trainer learns the label names and the loss's arguments from the model's class.
            model = shard_once(model, model.compute_device, {}).module
        super().__init__(model, *args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.auto_find_batch_size:
            raise ValueError(
                "ShardedTrainer shards the model itself, and its ranks must stay in step. Leave `fsdp`, "
                "`deepspeed` and `auto_find_batch_size` out of TrainingArguments and Accelerate's config."
            )
        self.accelerator.scaler = sharded_scaler(self.accelerator.scaler, self.args.device)

    @property
    def sharded_model(self) -> FullyShardedDataParallel:
        """The wrapper. It is made at the first use, in which all ranks must take part."""
        return shard_once(self.model, self.args.device, self.fsdp_options)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model need not fit. Wrapping moves each rank's shards."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        # In evaluation mode Accelerate adds autocast and compilation, but not DistributedDataParallel.
        return self.accelerator.prepare_model(
            self.sharded_model, device_placement=False, evaluation_mode=True
        )

    def create_optimizer(self, model: Any = None) -> Any:
        """An optimizer that needs whole matrices, as for `optim="adafactor"`, runs as a `WholeOptimizer`."""
        module = self.sharded_model.module  # such an optimizer is built on the pieces
        if self.optimizer is None:
            optimizer = super().create_optimizer(module)
            if needs_whole_tensors(optimizer):
                self.optimizer = WholeOptimizer(type(optimizer), optimizer.param_groups, **optimizer.defaults)
        return self.optimizer

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """`Trainer` walks `named_children()`, where each wrapper would add a level to the names."""
        with PlainView(model, "get_decay_parameter_names") as view:
            return super().get_decay_parameter_names(view.module)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """A subclass that is also a `Seq2SeqTrainer` calls `self.model.generate`."""
        with overriding(self.model, "generate", getattr(self.sharded_model, "generate", None)):
            return super().prediction_step(*args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """As in `Trainer`, from the size of the whole model."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if tokens is None or not hasattr(self.model, "num_parameters"):
            return 0
        if self._flops_per_token is None:
            self._flops_per_token = 6 * self.sharded_model.num_parameters(exclude_embeddings=True)
        return self._flops_per_token * tokens.numel()

    # Checkpoints

    @property
    def _has_pretrained_format(self) -> bool:
        return isinstance(self.model, PreTrainedModel) or saves_adapters(self.model)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        output_dir, writes = output_dir or self.args.output_dir, self.args.should_save
        with contextlib.ExitStack() as stack:
            if self._has_pretrained_format:
                self.sharded_model.save_pretrained(output_dir, is_main_process=writes)
                # What is left for Trainer to write is the tokenizer and the arguments.
                stack.enter_context(overriding(self.model, "save_pretrained", lambda *_, **__: None))
            else:
                state_dict = whole_model_state(self.sharded_model, writes)
            super()._save(output_dir, state_dict)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        rank0_only = not self.args.save_on_each_node
        state = whole_optimizer_state(self.sharded_model, self.optimizer.optimizer, rank0_only)
        with overriding(self.optimizer, "state_dict", lambda: state):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._has_pretrained_format:
            load_pretrained(self.sharded_model, Path(resume_from_checkpoint))
        else:
            load_file(self.sharded_model, Path(resume_from_checkpoint, "model.safetensors"))

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, "optimizer.pt").is_file():  # as with `save_only_model`
            return
        # Mapped, so that a rank reads only the pages of its own pieces.
        state = torch.load(Path(checkpoint, "optimizer.pt"), "cpu", weights_only=True, mmap=True)
        load_optimizer_state(self.sharded_model, self.optimizer.optimizer, state)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))
