"""Tells whether parameters have changed between a forward and its backward, as autograd would."""

import torch
from torch import nn

from .._base import _torch
from .._params.audit import sums_of


class Changes:
    """For the parameters of one handle. Call it under `without_torch_function`."""

    def __init__(self, params: list[nn.Parameter]) -> None:
        self._params = params
        self._generation = 0
        # From a forward to its backward: by index, the version and checksum before a write through `.data`.
        self._overwritten: dict[int, tuple[int, torch.Tensor]] | None = None

    def versions(self) -> list[int]:
        with _torch.without_torch_function():
            return [param._version + self._generation for param in self._params]

    def replace(self, old_version: int = 0) -> None:
        """The shard or a parameter is another object now, whose version counts from zero."""
        self._generation += old_version + 1

    def await_backward(self) -> None:
        self._overwritten = {} if self._params[0].requires_grad else None

    def before_write(self, index: int) -> None:
        """Here `.data` shares the version. But values that are put back before the backward are no change."""
        index = index if len(self._params) > 1 else 0
        if self._overwritten is not None and index not in self._overwritten:
            self._overwritten[index] = self._params[index]._version, self._sums(index)

    def any_since(self, versions: list[int]) -> bool:
        """When backward reaches the handle."""
        overwritten, self._overwritten = self._overwritten or {}, None
        for index, (version, sums) in overwritten.items():
            changed = not torch.equal(self._sums(index), sums)
            _torch.set_version(self._params[index], version + changed)
        return self.versions() != versions

    def _sums(self, index: int) -> torch.Tensor:
        param = self._params[index]
        return sums_of(param) if param.numel() else torch.zeros(0)
