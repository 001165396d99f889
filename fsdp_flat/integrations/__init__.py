"""Adapters for transformers, PEFT, Accelerate and Lightning. Each name imports only its own library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .accelerator import ShardedAccelerator
    from .pretrained import load_pretrained, shard_pretrained
    from .strategy import ShardedStrategy
    from .trainer import ShardedTrainer

__all__ = ["ShardedAccelerator", "ShardedStrategy", "ShardedTrainer", "load_pretrained", "shard_pretrained"]

#: Each name's module, and the extra that installs what it imports.
_HOMES = {
    "ShardedAccelerator": ("accelerator", "accelerate"),
    "ShardedStrategy": ("strategy", "lightning"),
    "ShardedTrainer": ("trainer", "transformers"),
    "load_pretrained": ("pretrained", "transformers"),
    "shard_pretrained": ("pretrained", "transformers"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _HOMES[name]
    try:
        return getattr(importlib.import_module(f".{module}", __name__), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} needs `{error.name}`. Install fsdp_flat with its `{extra}` extra.", name=error.name
        ) from error
