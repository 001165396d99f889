"""Mixed precision for all but parameters: a unit's buffers, inputs and outputs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence


class Buffers:
    """A unit's floating-point buffers. Forward sees them in `buffer_dtype`, all else in their own."""

    def __init__(self, modules: list[nn.Module], dtype: torch.dtype | None) -> None:
        self._modules, self._dtype = modules if dtype else [], dtype
        self._masters: list[tuple[nn.Module, str, torch.Tensor]] | None = None

    def lower(self) -> None:
        if self._masters is not None:
            return
        self._masters = []
        for module in self._modules:
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.is_floating_point() and buffer.dtype != self._dtype:
                    self._masters.append((module, name, buffer.data))
                    with torch.inference_mode(buffer.is_inference()):
                        buffer.data = buffer.data.to(self._dtype)

    def restore(self) -> None:
        """Go back to the buffers' own dtypes. An element that has not changed loses no digits."""
        for module, name, master in self._masters or ():
            if (buffer := module._buffers.get(name)) is not None:
                with torch.inference_mode(buffer.is_inference()):
                    restored = buffer.data.to(master.dtype)
                    if (buffer.shape, buffer.device) == (master.shape, master.device):
                        restored = torch.where(buffer.data == master.to(buffer.dtype), master, restored)
                    buffer.data = restored
        self._masters = None


class Conversion:
    """Casts and moves the tensors in a call's arguments, without losing what the call does to them.

    A container with nothing to convert is passed as it is. Any other is copied, and `write_back`
    carries the call's changes over to the caller's.
    """

    def __init__(self, dtype: torch.dtype | None, device: torch.device | None) -> None:
        self._dtype, self._device = dtype, device
        #: The dtype that the last tensor to be cast had.
        self.came_from: torch.dtype | None = None
        self._converted: dict[int, Any] = {}  # by the id of the caller's object
        self._made: list[tuple[Any, Any, int | None]] = []  # the caller's, ours, and our tensor's version

    def __call__(self, value: Any) -> Any:
        if id(value) in self._converted:  # `f(x, x)` stays one tensor, and a cycle ends
            return self._converted[id(value)]
        self._converted[id(value)] = value
        made = self._tensor(value) if isinstance(value, torch.Tensor) else _rebuilt(value, self)
        if made is not value:
            self._converted[id(value)] = made
            tracked = isinstance(made, torch.Tensor) and not made.is_inference()
            self._made.append((value, made, made._version if tracked else None))
        return made

    def write_back(self) -> None:
        theirs = {id(made): value for value, made, _ in self._made}
        for value, made, version in self._made:
            if isinstance(made, torch.Tensor):
                trains = value.is_leaf and value.requires_grad  # autograd lets nothing write to those
                if version is not None and made._version != version and not trains:
                    value.copy_(made)
            elif isinstance(made, list):
                value[:] = [theirs.get(id(item), item) for item in made]
            elif not isinstance(made, tuple):
                target, source = (value, made) if isinstance(made, dict) else (vars(value), vars(made))
                for key in target.keys() - source.keys():
                    del target[key]
                for key, item in source.items():
                    target[key] = theirs.get(id(item), item)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
        if dtype != tensor.dtype:
            self.came_from = tensor.dtype
        return tensor.to(self._device or tensor.device, dtype)


def _rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A container like `value` with its items converted, or `value` itself if none changed."""
    if isinstance(value, PackedSequence):  # its batch sizes stay on the CPU
        data = convert(value.data)
        return value if data is value.data else value.to(data.device)._replace(data=data)
    if isinstance(value, list | tuple):
        items: Any = dict(enumerate(value))
    elif isinstance(value, dict):
        items = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        items = vars(value)
    else:
        return value
    changed = {key: made for key, item in items.items() if (made := convert(item)) is not item}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list((items | changed).values()))
    duplicate: Any = copy.copy(value)
    target = duplicate if isinstance(value, list | dict) else vars(duplicate)
    for key, made in changed.items():
        target[key] = made
    return duplicate
