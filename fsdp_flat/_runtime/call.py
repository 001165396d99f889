"""Runs a module's forward, or another of its methods, as a call of its unit."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._base import _torch
from .._params import bindings
from .._params.weight import WRITE_CURE
from .first_calls import FIRST_CALLS
from .passes import Frame
from .precision import Conversion
from .runtime import RUNTIME
from .unit import Unit
from .watching import WATCH


def call(unit: Unit, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            frame = RUNTIME.enter(unit, (args, kwargs), running.locked)
            outermost = frame.running.depth == 1 and not _torch.in_backward()
            try:
                if outermost:
                    FIRST_CALLS.begin(unit, function)
                before = FIRST_CALLS.before_call(frame.handles) if FIRST_CALLS.active else None
                output = function(*args, **kwargs)
                if before:
                    FIRST_CALLS.after_call(frame.handles, before)
            except BaseException:
                _exit(frame, outermost, failed=True)
                raise
            _exit(frame, outermost, failed=False, output=output)
    except BaseException:
        RUNTIME.unwind()
        raise
    if conversion is not None:
        conversion.write_back()
        if unit.options.precision_island and conversion.came_from is not None:
            output = Conversion(conversion.came_from, None)(output)
    return output


def _exit(frame: Frame, outermost: bool, failed: bool, output: Any = None) -> None:
    try:
        RUNTIME.exit(frame, failed, output)
    except BaseException:
        failed = True
        raise
    finally:
        if outermost:
            _end_checks(frame.unit, failed)


def _end_checks(unit: Unit, failed: bool) -> None:
    written = WATCH.end_forward() if WATCH.handles or WATCH.lent else None
    if FIRST_CALLS.active:
        FIRST_CALLS.end(unit, failed or written is not None)
    if written is not None and not failed:
        raise RuntimeError(
            f"A forward modified its own parameters in place, those of {written.label}. {WRITE_CURE}"
        )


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
    accessor that one rank calls alone, so a unit is gathered only if the method turns out to
    call one of its modules or to compute with one of its parameters.
    """

    def resumed(generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Each stretch between two yields is a call: the caller may train in between."""
        sent = None
        with contextlib.closing(generator):
            while True:
                with _OnDemand(unit):
                    try:
                        item = generator.send(sent)
                    except StopIteration as stop:
                        return stop.value
                sent = yield item

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves((args, kwargs))):
            output = call(unit, method, args, kwargs)
        else:
            with _OnDemand(unit):
                output = method(*args, **kwargs)
        return resumed(output) if inspect.isgenerator(output) else output

    return run


class _OnDemand:
    """A call of a unit that begins when a weight is first needed, if ever."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._frames: list[Frame] = []
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._nesting = RUNTIME.depth, _torch.saved_tensor_hooks()

    def __enter__(self) -> None:
        WATCH.start(self._unit.family)
        bindings.RESCUERS.append(self._gather)

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        bindings.RESCUERS.pop()
        with contextlib.ExitStack() as stack:
            if RUNTIME.depth == len(self._frames):
                stack.callback(_end_checks, self._unit, kind is not None)
            for frame in self._frames:
                stack.push(functools.partial(_leave, frame, kind is not None))

    def _gather(self, wanted: bindings.Bindings) -> None:
        # A frame outlasts whatever the method has entered by now, so that must be nothing.
        if self._nesting != (RUNTIME.depth, _torch.saved_tensor_hooks()):
            return
        holder = next((unit for unit in _units(self._unit) if wanted.owner in unit.handles), None)
        with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
            for unit in (self._unit, holder) if holder else ():
                if all(frame.unit is not unit for frame in self._frames):
                    self._frames.append(RUNTIME.enter(unit, ()))
                    self._nesting = RUNTIME.depth, _torch.saved_tensor_hooks()


def _leave(frame: Frame, failed: bool, kind: type[BaseException] | None, *_: Any) -> None:
    RUNTIME.exit(frame, failed or kind is not None)


def _units(unit: Unit) -> Iterator[Unit]:
    yield unit
    for child in unit.children:
        yield from _units(child)
