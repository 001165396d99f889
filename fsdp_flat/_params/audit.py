"""Finds writes to a gathered weight that leave its version as it is, by comparing checksums."""

from collections.abc import Sequence

import torch

from .._base import _torch
from .._base.checksum import sums


class Audit:
    """For one handle. Weights are watched from some moment of a call until it ends."""

    def __init__(self) -> None:
        #: Whether a forward's weights are bound. At other times, no write would be lost.
        self.is_open = False
        self._watched: dict[int, tuple[list[torch.Tensor], torch.Tensor]] = {}
        self._flags: tuple[torch.Tensor, torch.Tensor] | None = None  # on the device, and on the host

    def open(self, weights: Sequence[torch.Tensor]) -> None:
        self.is_open, self._watched = True, {}
        if weights:
            self.watch(*weights)

    def watch(self, *weights: torch.Tensor) -> None:
        filled = [weight for weight in weights if weight.numel()]
        if self.is_open and filled and id(filled[0]) not in self._watched:
            self._watched[id(filled[0])] = filled, sums_of(*filled)

    def close(self) -> bool:
        """Whether a write was seen. The host does not wait for an accelerator, and learns it a call later."""
        self.is_open = False
        while self._watched:
            weights, before = self._watched.popitem()[1]
            with _torch.without_dispatch_modes(), _torch.inference_mode(False):
                if self._flags is None:
                    on_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=not before.is_cpu)
                    self._flags = on_host.to(before.device, non_blocking=True), on_host
                self._flags[0].logical_or_((sums_of(*weights) != before).any())
                self._flags[1].copy_(self._flags[0], non_blocking=True)
        if self._flags is None:
            return False
        with _torch.without_dispatch_modes():
            written = bool(self._flags[1])
        self._flags = None if written or self._flags[0].is_cpu else self._flags
        return written


def sums_of(*tensors: torch.Tensor) -> torch.Tensor:
    # A selective checkpoint would expect these operations again when it recomputes.
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        return sums(tensors)
