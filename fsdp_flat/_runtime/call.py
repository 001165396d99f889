"""Runs a module's forward, or any other function, as a call of a unit."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base import _torch
from .precision import Conversion
from .runtime import RUNTIME
from .unit import Unit


def call(
    unit: Unit,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    full_precision: bool | None = None,
) -> Any:
    """Call `function` with the unit's weights gathered, and its inputs cast and moved."""
    if _torch.in_func_transform():  # it would wrap the lasting views of pooled buffers
        raise RuntimeError(
            f"A torch.func transform cannot pass through {unit.label}. Use torch.autograd.grad or "
            "torch.autograd.forward_ad, or move the transform inside the unit's forward."
        )
    conversion = _input_conversion(unit)
    if conversion is not None:
        args, kwargs = conversion((args, kwargs))
    try:
        with (running := threading.Lock()):  # which no exception can leave locked
            with _torch.without_torch_function():
                frame = RUNTIME.enter(unit, (args, kwargs), running.locked, full_precision)
            try:
                output = function(*args, **kwargs)
            except BaseException:
                RUNTIME.exit(frame, failed=True)
                raise
            RUNTIME.exit(frame, output=output)
    except BaseException:
        RUNTIME.unwind()
        raise
    if conversion is not None:
        conversion.write_back()
        if unit.options.precision_island and conversion.came_from is not None:
            output = Conversion(conversion.came_from, None)(output)
    return output


def _input_conversion(unit: Unit) -> Conversion | None:
    precision, dtype, device = unit.options.mixed_precision, None, None
    # An inner unit that is called first takes the root's part, but not when it is recomputed.
    outermost = unit.is_root or not (RUNTIME.depth or _torch.in_backward())
    if outermost and unit.topology.device.type != "cpu":
        device = unit.topology.device
    if unit.options.precision_island:
        dtype = next((handle.dtype for handle in unit.own if handle.dtype.is_floating_point), torch.float32)
    elif precision.param_dtype and (
        precision.cast_forward_inputs or (outermost and precision.cast_root_forward_inputs)
    ):
        summoned = [handle for handle in unit.handles or unit.family if handle.summoned]
        dtype = None if unit.full_precision or summoned else precision.param_dtype
    return Conversion(dtype, device) if dtype or device else None
