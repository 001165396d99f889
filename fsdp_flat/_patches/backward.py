"""What happens where `backward` and `torch.autograd.grad` start autograd's engine."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._base import _torch
from .._params.graph import ON_PIECES, prepare_backward
from .._params.place import Sharded, is_hidden
from .._params.weight import source_of
from .._runtime.access import IN_FUNCTIONS
from .._storage.flat_param import all_handles
from ..errors import ShardedError
from .patch import require


def install() -> None:
    run: Any = getattr(torch.autograd, "_engine_run_backward", None)
    starters = inspect.unwrap(torch.autograd.backward), inspect.unwrap(torch.autograd.grad)
    called = run and all("_engine_run_backward" in each.__code__.co_names for each in starters)
    require("backward", called, "backward and grad start the engine through _engine_run_backward")
    torch.autograd._engine_run_backward = functools.wraps(run)(functools.partial(_start, run))


def _start(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`args` are: outputs, their gradients, retain_graph, create_graph, inputs, allow_unused."""
    outputs, create_graph = args[0], args[3]
    if IN_FUNCTIONS or ON_PIECES:
        prepare_backward(outputs)
    for each in args[4]:
        _refuse_hidden(each)
    if not kwargs.get("accumulate_grad", True):  # `torch.autograd.grad`
        return _run_with_twins(run, args, kwargs) if _torch.in_backward() else run(*args, **kwargs)
    if not create_graph:
        return run(*args, **kwargs)
    waiting = [param for handle in all_handles() for param in handle.params if param.grad is None]
    result = run(*args, **kwargs)
    with torch.enable_grad(), _torch.without_torch_function():
        for param in waiting:
            if param.grad is not None:
                _NoGraph.apply(param.grad, param)
    return result


def _refuse_hidden(wanted: Any) -> None:
    """No graph leads to a parameter that is hidden in a flat one, so it would pass for unused."""
    if _torch.in_backward() and type(wanted) is torch.Tensor and wanted.is_leaf:  # maybe a saved stand-in
        wanted = getattr(torch.autograd.graph.get_gradient_edge(wanted).node, "variable", None)
    if isinstance(wanted, Sharded) and is_hidden(wanted):
        raise ShardedError(
            f"torch.autograd.grad cannot return the gradients of {wanted._origin.place.name}, nor can "
            "backward give it one, as it is part of a flat parameter. Wrap with use_orig_params=True, and "
            "call backward."
        )


class _NoGraph(torch.autograd.Function):
    """Marks a gradient that lacks the graph that `create_graph` asked for, and would pass for a constant."""

    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(grad)
        return grad

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "The `.grad` of a sharded parameter cannot be differentiated, as it is averaged outside the "
            "graph. Take torch.autograd.grad of the weight inside its unit's forward. Gradients of inputs "
            "work anywhere."
        )


def _run_with_twins(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Find the gradient of each weight and of its twin, and add them up.

    An adjoint solver runs its module again in backward, and asks for the gradients of the weights that it was
    given in forward. The module shows other tensors by then, which autograd would not know to be the same.
    """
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
