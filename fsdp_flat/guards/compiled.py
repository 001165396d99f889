"""The hooks that `torch.compile` traces into, so that it compiles another model's clip and step whole.

Any other function of the package ends a graph, and so runs for real. That is what a sharded model needs.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import fit, steps

_local_norm = inspect.unwrap(nn.utils.get_total_norm)


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    # `_holds_ours` comes first: tracing placeholders would fail before the checks can say what is wrong.
    plain = torch.compiler.is_dynamo_compiling() and not _holds_ours(id(optimizer))
    if plain and all(_unmarked(group["params"]) for group in optimizer.param_groups):
        return None
    return steps.check_step(optimizer, args, kwargs)


def clip(
    original: Callable[..., torch.Tensor], parameters: Any, max_norm: float, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """`clip_grad_norm_`. Its `get_total_norm` cannot decide this, as traced gradients bear no marks."""
    if torch.compiler.is_dynamo_compiling():
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if _unmarked(parameters) and not _are_ours(*parameters):
            return _clip_locally(parameters, max_norm, *args, **kwargs)
    return original(parameters, max_norm, *args, **kwargs)


def _clip_locally(
    params: list[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    grads = [param.grad for param in params if param.grad is not None]
    norm = _local_norm(grads, norm_type, error_if_nonfinite, foreach)
    nn.utils.clip_grads_with_norm_(params, max_norm, norm, foreach)
    return norm


def _unmarked(params: list[torch.Tensor]) -> bool:
    """Dynamo guards on this, and so does not reuse the graph for pieces that have the same shapes."""
    return not any(hasattr(param, "_fsdp_flattened") for param in params)


def _asked_while_tracing(question: Callable[..., bool]) -> Callable[..., bool]:
    """Dynamo calls it once, on the real objects. `assume_constant_result` would import all of dynamo."""
    vars(question)["_dynamo_marked_constant"] = True
    return question


@_asked_while_tracing
def _holds_ours(optimizer_id: int) -> bool:
    """torch 2.11 passes only constants and tensors. The frame that it traces keeps the optimizer alive."""
    return fit.any_of_ours(fit.params_of(ctypes.cast(optimizer_id, ctypes.py_object).value))


@_asked_while_tracing
def _are_ours(*params: torch.Tensor) -> bool:
    return fit.any_of_ours(params)
