"""The attributes of a module whose parameters were tensor-parallel `DTensor`s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .bindings import Bindings
from .tensor_parallel import Block, is_dtensor, local_of


class DTensorBindings(Bindings):
    """Shows blocks as `DTensor`s. To the rest of the package they remain plain tensors."""

    def __init__(
        self, originals: list[nn.Parameter], names: list[str], owner: Any, blocks: list[Any]
    ) -> None:
        super().__init__(originals, names, owner)
        self._blocks: list[Block | None] = blocks
        self._plain: Sequence[torch.Tensor] = ()
        self._versions: list[int] = []
        self.splits_weights = True

    def show(self, tensors: Sequence[torch.Tensor], to_compute: bool = False) -> None:
        # Backward binds weights too, for checkpoints to compute with.
        with _torch.inference_mode(False), torch.enable_grad():
            dtensor = [_as_dtensor(*each, to_compute) for each in zip(self._blocks, tensors, strict=True)]
        super().show(dtensor, to_compute)
        self._plain, self._versions = tensors, [each._version for each in dtensor]

    def rest(self) -> None:
        super().rest()
        self._plain = ()

    def shown_version(self) -> int:
        # A write to a DTensor leaves the version of its block as it is.
        pairs = zip(self.shown or (), self._versions, strict=True)
        return self._plain[0]._version + sum(each._version - version for each, version in pairs)

    def current(self) -> list[torch.Tensor | None]:
        found = super().current()
        for index, plain in enumerate(self._plain):
            if is_dtensor(dtensor := found[index]):
                found[index] = (
                    plain if local_of(dtensor).data_ptr() == plain.data_ptr() else local_of(dtensor)
                )
                if type(plain) is nn.Parameter and dtensor.is_leaf:  # type: ignore[union-attr]
                    _carry(dtensor, plain)
        return found


def _as_dtensor(block: Block | None, tensor: torch.Tensor, to_compute: bool) -> torch.Tensor:
    if block is None:
        return tensor
    if to_compute or not tensor.is_leaf:
        return block.as_dtensor(tensor)
    param = nn.Parameter(block.as_dtensor(tensor.detach()), tensor.requires_grad)  # of a summon
    if tensor.grad is not None and tensor.grad.shape == tensor.shape:
        param.grad = block.as_dtensor(tensor.grad.to(tensor.dtype))
    return param


def _carry(dtensor: Any, plain: torch.Tensor) -> None:
    """What was done to a summoned `DTensor`, apart from its values."""
    plain.requires_grad_(dtensor.requires_grad)
    if dtensor.grad is not None or plain.grad is None or plain.grad.shape == plain.shape:
        plain.grad = local_of(dtensor.grad)
