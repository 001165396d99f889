"""What autograd saves of tensor-parallel weights."""

from typing import Any

import torch

from .._base import _torch
from .._params.tensor_parallel import Block, is_dtensor, local_of
from .capture import Capture


class BlockCapture(Capture):
    """Saves the block of a `DTensor` weight as any other weight is saved: without its memory."""

    def hooks(self) -> _torch.SavedTensorHooks:
        hooks = super().hooks()
        if self._outer is not None:
            return hooks
        self._pack_name = hooks[0].__name__  # the bound method would make a cycle
        return self._pack_block, self._unpack_block

    def _pack_block(self, tensor: torch.Tensor) -> Any:
        is_weight = is_dtensor(tensor) and self._use_of(local_of(tensor)) is not None
        pack = getattr(self, self._pack_name)
        return (pack(local_of(tensor)), Block.of(tensor)) if is_weight else (pack(tensor), None)

    def _unpack_block(self, saved: Any) -> torch.Tensor:
        packed, block = saved
        return self._unpack(packed) if block is None else block.as_dtensor(self._unpack(packed))
