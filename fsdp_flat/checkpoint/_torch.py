"""The private torch names that checkpoints need. `test_checkpoint_torch.py` exercises each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: `shell(cls, shape, dtype=, device=, requires_grad=)`: a tensor with a description and no memory.
shell: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
IncompatibleKeys: Any = nn.modules.module._IncompatibleKeys


def is_foreign(value: torch.Tensor) -> bool:
    """Whether this is one of torch's distributed tensors, which are cut otherwise than our shards."""
    return type(value).__name__ in ("DTensor", "ShardedTensor", "RowPiece")  # they are slow to import


def gather_foreign(value: torch.Tensor) -> torch.Tensor:
    """The whole of a `DTensor` or `ShardedTensor`. All ranks that share it must call this."""
    from torch.distributed._state_dict_utils import _gather_state_dict  # slow to import

    return _gather_state_dict({"": value}, pg=vars(value).get("_process_group"))[""]
