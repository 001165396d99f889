"""Lets `torch.func`'s grad, vjp and jacrev run inside a unit, though they refuse saved-tensor hooks."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from .._base import _torch
from .._runtime.capture import Capture
from .patch import intercept


def install() -> None:
    intercept("transforms", torch.autograd.graph.disable_saved_tensors_hooks, _without_our_hooks)


def _without_our_hooks(disable: Callable[..., Iterator[None]], error_message: str) -> Iterator[None]:
    """What is saved meanwhile keeps its gathered copy until backward, as any tensor that points there."""
    with contextlib.ExitStack() as stack:
        while (top := _torch.saved_tensor_hooks()) and isinstance(getattr(top[0], "__self__", None), Capture):
            _torch.pop_saved_tensor_hooks()
            stack.callback(_torch.push_saved_tensor_hooks, *top)
        yield from disable(error_message)
