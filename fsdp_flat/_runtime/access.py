"""Serves a program that reaches a unit by another way than its wrapper: through a parameter or a module."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._base import _torch
from .._params import overrides
from .._params.graph import DIVERTED
from .._params.place import COPY_REFUSAL, Context
from .._storage.flat_param import FlatParamHandle
from ..errors import ShardedError
from .call import call
from .operations import operation
from .runtime import RUNTIME
from .unit import Unit, UnitModule

_Result = TypeVar("_Result")
#: The handles whose stand-ins an `autograd.Function` has used, and so may have been given.
IN_FUNCTIONS: "weakref.WeakSet[FlatParamHandle]" = weakref.WeakSet()
# `is_running` is a test of whether this thread is in a method that was called on a wrapper.
_METHOD = threading.local()


def connect(unit: Unit) -> None:
    """Make a new unit's parameters and modules lead to it."""
    for handle in unit.own:
        bindings = handle.bindings()
        assert bindings is not None
        bindings.access = ParameterAccess(unit, handle)
        for place in handle.places:
            place.connect(bindings.access)
    has_flat = not all(handle.use_orig_params for handle in unit.family)
    modules = [each for each in _with_weights(unit.module) if not isinstance(each, torch.jit.ScriptModule)]
    for module in modules if has_flat else ():
        overrides.install(module, overrides.named_parameters)
    calls = _ModuleCalls(unit, modules)
    calls.catch()
    for bindings in unit.bindings:
        bindings.calls[unit] = calls


def _with_weights(module: nn.Module) -> list[nn.Module]:
    """Those of a unit's modules that have a sharded parameter anywhere inside."""
    children = [child for child in module._modules.values() if child is not None]
    found = [each for child in children if not isinstance(child, UnitModule) for each in _with_weights(child)]
    own = (*module._parameters.values(), *overrides.hidden_in(module).values())
    if found or any(isinstance(each, UnitModule) or hasattr(each, "_origin") for each in (*children, *own)):
        found.append(module)
    return found


class _ModuleCalls:
    """Makes a call of a module from outside its unit a call of the unit, by replacing its `_call_impl`.

    A hook could not clean up after Ctrl-C. While the weights are bound the modules are as they were, so a
    forward pays nothing, and `torch.compile` sees nothing of this.
    """

    def __init__(self, unit: Unit, modules: list[nn.Module]) -> None:
        self._bindings = unit.bindings
        self._calls = [(vars(module), _ModuleCall(unit, module)) for module in modules]

    def let_through(self) -> None:
        for bindings in self._bindings:
            if bindings.shown is None:
                return
        for attributes, _ in self._calls:
            attributes.pop("_call_impl", None)

    def catch(self) -> None:
        for attributes, replacement in self._calls:
            attributes["_call_impl"] = replacement


class _ModuleCall:
    def __init__(self, unit: Unit, module: nn.Module) -> None:
        self._unit, self._module, self._bindings = unit, module, unit.bindings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(type(self._module)._call_impl, self._module)
        # `Module.compile` keeps this object, and a unit with no weights of its own is never bound.
        if all(each.shown is not None for each in self._bindings) and (self._bindings or RUNTIME.computing):
            return run(*args, **kwargs)
        return call(self._unit, run, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Refuses to copy a module whose weights are sharded."""
        if any(bindings.shown is None for bindings in self._bindings):
            raise ShardedError(COPY_REFUSAL)
        return functools.partial, (type(self._module)._call_impl, self._module)


class ParameterAccess:
    """The `Access` for one handle."""

    def __init__(self, unit: Unit, handle: FlatParamHandle) -> None:
        self.handle, self._unit = handle, unit

    def context(self, index: int | None) -> Context:
        if _torch.in_function_forward():
            IN_FUNCTIONS.add(self.handle)
            self.handle.gradient.calls += 2  # `step_in_backward` cannot know when all gradients are in
            return Context.FORWARD
        summoned = self.handle.summoned and index is not None
        if RUNTIME.computing or summoned or getattr(DIVERTED, "running", False):
            return Context.FORWARD
        return Context.METHOD if getattr(_METHOD, "is_running", bool)() else Context.BETWEEN_STEPS

    def weights(self, full_precision: bool | None = None) -> Sequence[torch.Tensor]:
        """Those that are bound, or else those of a call of the unit that does nothing but take them."""
        bindings = self.handle.bindings()
        assert bindings is not None
        if bindings.shown is not None:
            return bindings.shown
        lent = RUNTIME.lent
        key = self.handle, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if key not in lent:
            weights = call(self._unit, lambda: list(bindings.shown or ()), (), {}, full_precision)
            lent[key] = weights, weights[0]._version
            if _torch.in_function_forward():  # it may keep a mere pointer, for a kernel
                self._unit.last_lent = weights
        return lent[key][0]

    def together(self, exchange: Callable[[], _Result]) -> _Result:
        return operation("an operation on a sharded parameter")(exchange)()

    def average(self, index: int, grad: torch.Tensor | None) -> None:
        grads: list[torch.Tensor | None] = [None] * len(self.handle.originals)
        grads[index] = grad
        with _torch.without_torch_function():
            RUNTIME.running_backward().average(self.handle, grads)

    def expect_gradient(self) -> None:
        with _torch.without_torch_function():
            RUNTIME.running_backward().expect_gradient(self.handle)


def as_unit_call(unit: Unit, method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method such as `generate` work on the wrapper.

    Given a tensor, it is taken to compute, and runs as forward does. Otherwise it may well be an accessor
    that one rank calls alone, or edit weights, so it gathers only what it turns out to use.
    """

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves((args, kwargs))):
            output = call(unit, method, args, kwargs)
        else:
            output = _as_method(functools.partial(method, *args, **kwargs))
        return _resumed(output) if inspect.isgenerator(output) else output

    return run


def _as_method(body: Callable[[], _Result]) -> _Result:
    if getattr(_METHOD, "is_running", bool)():
        return body()
    with (running := threading.Lock()):  # which no exception can leave locked
        _METHOD.is_running = running.locked
        return body()


def _resumed(generator: Any) -> Generator[Any, Any, Any]:
    """Each stretch between two yields is a call of the method, as the caller may train in between."""
    sent = None
    with contextlib.closing(generator):
        while True:
            try:
                item = _as_method(functools.partial(generator.send, sent))
            except StopIteration as stop:
                return stop.value
            sent = yield item
