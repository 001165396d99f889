"""`torch.autograd.grad` inside backward, for the weights that a forward saw.

An adjoint solver runs its module again in backward, and asks for the gradients of the weights that it was
given in forward. The module shows other tensors by then, which autograd would not know to be the same.
"""

from collections.abc import Callable
from typing import Any

import torch

from .weight import source_of


def run_with_twins(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Have autograd's engine find the gradient of each weight and of its twin, and add them up."""
    *before, inputs, allow_unused = args
    twins = {place: twin for place, each in enumerate(inputs) if (twin := _twin(each)) is not None}
    if not twins:
        return run(*args, **kwargs)
    grads = list(run(*before, (*inputs, *twins.values()), True, **kwargs))
    for place, grad in zip(twins, grads[len(inputs) :], strict=True):
        if grad is not None:
            grads[place] = grad if grads[place] is None else grads[place] + grad
    del grads[len(inputs) :]
    if not allow_unused and any(grad is None for grad in grads):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."  # autograd's own words
        )
    return tuple(grads)


def _twin(tensor: Any) -> torch.Tensor | None:
    """What the modules show now in place of a weight from forward."""
    if (source := source_of(tensor)) is None:
        return None
    handle, index = source
    shown = handle.bindings()
    twin = shown.current()[index] if shown and handle.bound else None
    return twin if twin is not None and twin.requires_grad and twin.grad_fn is not tensor.grad_fn else None
