"""State dicts and checkpoints of sharded models. `docs/checkpoints.md` is the manual."""

from typing import Any

from .folder import load_checkpoint, save_checkpoint
from .piece_tensor import PieceTensor
from .state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

__all__ = [
    "PieceTensor",
    "StateDictOptions",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load_checkpoint",
    "save_checkpoint",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]


def __getattr__(name: str) -> Any:
    if name != "StateDictOptions":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch.distributed.checkpoint.state_dict import StateDictOptions  # slow to import

    return StateDictOptions
