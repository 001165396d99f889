"""The private torch names that checkpoints need. `test_checkpoint_torch.py` exercises each."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: `shell(cls, shape, dtype=, device=, requires_grad=)`: a tensor with a description and no memory.
shell: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
IncompatibleKeys: Any = nn.modules.module._IncompatibleKeys


def gather_foreign(value: torch.Tensor) -> torch.Tensor:
    """The whole of a `DTensor` or `ShardedTensor`. All ranks that share it must call this."""
    from torch.distributed._state_dict_utils import _gather_state_dict  # slow to import

    return _gather_state_dict({"": value}, pg=vars(value).get("_process_group"))[""]


def is_foreign(value: torch.Tensor) -> bool:
    """Whether this is one of torch's own distributed tensors."""
    return type(value).__name__ in ("DTensor", "ShardedTensor")


def running_options(function: str) -> Any:
    """The `StateDictOptions`, if we were called from this step of torch's `get_state_dict` family."""
    return _variable_of_caller("state_dict", function, "info")


def running_writer_format() -> str | None:
    """The file format of the storage writer that is asking a tensor for its data."""
    found = _variable_of_caller("filesystem", "_write_files_from_queue", "serialization_format")
    return found and found.value


def planning_a_broadcast() -> bool:
    """Whether the planner that goes with `BroadcastingTorchSaveReader` is asking a tensor for its blocks."""
    return _variable_of_caller("format_utils", "set_up_planner", "self") is not None


def _variable_of_caller(module: str, function: str, variable: str) -> Any:
    # torch passes none of these on, and a wrong guess would mean a wrong file or a hang.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == function and (
            frame.f_globals["__name__"] == f"torch.distributed.checkpoint.{module}"
        ):
            return frame.f_locals[variable]
    return None
