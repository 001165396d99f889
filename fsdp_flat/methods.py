"""Runs a module's forward, or another of its methods, as a call of its unit."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import _torch, bindings
from .precision import Conversion
from .runtime import RUNTIME, Frame
from .unit import Unit


def call(unit: Unit, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function` with the unit's weights gathered, and its inputs cast and moved."""
    conversion = _input_conversion(unit)
    if conversion is not None:
        args, kwargs = conversion((args, kwargs))
    frame = RUNTIME.enter(unit, (args, kwargs))
    try:
        output = function(*args, **kwargs)
    except BaseException:
        RUNTIME.exit(frame, failed=True)
        raise
    RUNTIME.exit(frame)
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


def as_unit_call(unit: Unit, method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method such as `generate` work on the wrapper.

    Given a tensor, it is taken to compute, and runs as forward does. Otherwise it may well be an
    accessor that one rank calls alone, so the unit is gathered only if the method turns out to
    call a module or to use a placeholder.
    """

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves((args, kwargs))):
            return call(unit, method, args, kwargs)
        frames: list[Frame] = []
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        nesting = RUNTIME.depth, _torch.saved_tensor_hooks()

        def begin() -> None:
            # The frame outlasts whatever the method has entered by now, so that must be nothing.
            if not frames and nesting == (RUNTIME.depth, _torch.saved_tensor_hooks()):
                with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
                    frames.append(RUNTIME.enter(unit, ()))

        bindings.RESCUERS.append(begin)
        failed = True
        try:
            output = method(*args, **kwargs)
            failed = False
        finally:
            bindings.RESCUERS.pop()
            for frame in frames:
                RUNTIME.exit(frame, failed)
        return output

    return run
