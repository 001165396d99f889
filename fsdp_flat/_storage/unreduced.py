"""Whole gradients that `no_sync` holds back, and how they pass for the `.grad` of a shard."""

from collections.abc import Sequence

import torch
from torch import nn

from .._base import _torch
from .._base.layout import Cut


def attach_grad(param: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Make this very object `param.grad`, even with a shape, dtype or device that torch would refuse."""
    with _torch.without_torch_function():
        if grad is None or (grad.shape, grad.dtype, grad.device) == (param.shape, param.dtype, param.device):
            param.grad = grad
        else:
            values, grad.data = grad.data, param.new_empty(()).expand(param.shape)
            param.grad = grad
            grad.data = values


class Unreduced:
    """This rank's whole gradients, while `no_sync` holds them back.

    Between backwards each is its param's `.grad`, so `zero_grad`, or whatever else is done to that,
    acts as on a plain model's. During a backward they are off the params, to which autograd may give
    the gradient of a piece, from a penalty in the loss.
    """

    def __init__(
        self, flat: torch.Tensor, cut: Cut, params: list[nn.Parameter], use_orig_params: bool
    ) -> None:
        shard = flat[cut.before.numel : cut.before.numel + cut.own.numel]
        #: One for each original.
        self.views = cut.whole.views(flat)
        #: By index, the `.grad` of each param that has one here.
        self.grads: dict[int, torch.Tensor] = {}
        self._params, self._world_size = params, cut.layout.world_size
        self._wholes = self.views if use_orig_params else [flat]
        self._pieces = cut.own.views(shard) if use_orig_params else [shard]
        self._on_params = False

    def add(self, grads: Sequence[torch.Tensor | None], used: int) -> None:
        """Add whole gradients, one or None for each original, which belong to the params in `used`."""
        self._take_off_params()
        pairs = [pair for pair in zip(self.views, grads, strict=True) if pair[1] is not None]
        for index, whole in enumerate(self._wholes):
            if used >> index & 1:
                self.grads.setdefault(index, whole)
        if pairs:
            torch._foreach_add_(*zip(*pairs, strict=True))

    def put_on_params(self) -> None:
        if not self._on_params:
            self._take_off_params()
            self._on_params = True
            for index in self.grads:
                self.grads[index] = self._wholes[index].detach()
                attach_grad(self._params[index], self.grads[index])

    def _take_off_params(self) -> None:
        for index, (param, whole) in enumerate(zip(self._params, self._wholes, strict=True)):
            grad, param.grad = param.grad, None
            if grad is not None and grad is self.grads.get(index):
                if grad.data_ptr() != whole.data_ptr():  # its `.data` was replaced
                    grad.data = whole.copy_(grad)
                continue
            if self._on_params and self.grads.pop(index, None) is not None:  # it was cleared or replaced
                whole.zero_()
            if grad is not None:
                # Already averaged. Only this rank adds it, so scale it up for the average to come.
                piece = self._pieces[index]
                piece.add_(grad.detach().to(piece), alpha=self._world_size)
                self.grads[index] = whole
        self._on_params = False
