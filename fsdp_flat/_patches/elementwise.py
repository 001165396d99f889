"""Finds out, on small tensors, whether an optimizer gives a piece the update that the whole tensor gets.

The optimizer itself takes the steps, with its attributes exchanged for a miniature of them. So it has the
options that it was built with, however it stores them, and keeps no trace of the trial.
"""

import collections
import contextlib
import functools
import inspect
import io
import math
import pickle
import random
import types
import warnings
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._base import _torch
from .._storage.flat_param import handle_of, params_of


class Stepping(Enum):
    """Why we step an optimizer ourselves."""

    ON_PIECES = auto()  # to compare them with whole tensors
    BY_UNITS = auto()  # in backward, or in its trial


#: Not empty during such a step. Its `super().step()` may run our hooks, which then do nothing.
RUNNING: list[Stepping] = []
OPT_OUT = "If it is meant to run on shards, set `optimizer.accepts_shards = True`."

_STEPS, _PARAMS_OF_A_GROUP = 8, 32
#: A whole tensor has this many rows and columns, and the piece is its first elements.
_ROWS, _COLUMNS, _PIECE = 16, 10, 64
#: The piece stays under any limit that an optimizer may clip to, and the rest exceeds it.
_QUIET, _LOUD = 1e-3, 1e2
_SHARED = (types.FunctionType, types.ModuleType, type, nn.Module, dist.ProcessGroup)


def accepts_shards(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "accepts_shards", False))


def is_torchs(optimizer: Optimizer) -> bool:
    """torch's own optimizers are known, and need no trial."""
    return type(optimizer).__module__.startswith("torch.optim.")


def bare_step(optimizer: Optimizer) -> Callable[..., Any]:
    """The class's `step` without torch's wrapper, so that hooks and schedulers do not see the call."""
    return inspect.unwrap(type(optimizer).step, stop=lambda step: not getattr(step, "hooked", False))


@contextlib.contextmanager
def running(why: Stepping) -> Iterator[None]:
    RUNNING.append(why)
    try:
        yield
    finally:
        RUNNING.pop()


def is_elementwise(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """False if `step(*args, **kwargs)` is shown to go wrong on shards. Needs no other rank."""
    try:
        trial = _Trial(Stepping.ON_PIECES, optimizer, args, kwargs)
        piece = trial.run(whole=False)
        if _agree([moved[:_PIECE] for moved in trial.run(whole=True)], piece):
            return True
        if _agree(trial.run(whole=False), piece):
            return False
        problem = "its results do not repeat"
    except _Verdict as verdict:
        return verdict.fits
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"{type(optimizer).__name__} could not be tried on small tensors ({problem}). Any norm or other "
        f"statistic that it takes will cover this rank's shards only. {OPT_OUT}",
        stacklevel=2,
    )
    return True


def steps_alike(optimizer: Optimizer, other_step: Callable[[], None]) -> bool:
    """False if `other_step`, which steps this optimizer, is shown to give other results than its own step."""
    try:
        trial = _Trial(Stepping.BY_UNITS, optimizer, (), {})
        usual = trial.run(whole=True)
        repeats = _agree(trial.run(whole=True), usual)
        return not repeats or _agree(trial.run(whole=True, step=other_step), usual)
    except _Verdict as verdict:
        return not verdict.exchanges
    except Exception:  # of which `is_elementwise` warns
        return True


def _agree(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return torch.allclose(torch.cat(first), torch.cat(second), rtol=1e-4, atol=_QUIET * 1e-5, equal_nan=True)


class _Verdict(BaseException):
    """Ends a trial early, past any `except Exception` of the optimizer's."""

    def __init__(self, fits: bool, exchanges: bool = False) -> None:
        self.fits, self.exchanges = fits, exchanges


class _Trial(pickle.Pickler):
    """Pickling visits all that the optimizer holds, and lets us choose what stands for each thing."""

    def __init__(self, why: Stepping, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self._why, self._file = why, io.BytesIO()
        super().__init__(self._file)
        self._optimizers = [optimizer]  # and those that it wraps
        self._held: list[Any] = []
        self._params = {id(p): p for p in params_of(optimizer)}
        self._by_shape = {param.shape: param for param in self._params.values() if param.dim()}
        self._device = next(iter(self._params.values())).device
        real = [each for param in self._params.values() for each in (param, param.grad)]
        self._real = _storages(real)
        self.dump(([_without_closure(arg) for arg in args], {k: _without_closure(kwargs[k]) for k in kwargs}))
        for each in self._optimizers:
            if why is Stepping.ON_PIECES and accepts_shards(each):
                raise _Verdict(True)
            self.dump({name: _for_trial(name, value) for name, value in vars(each).items()})

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, (torch.Tensor, Optimizer, *_SHARED)):
            return None
        if isinstance(value, Optimizer) and value not in self._optimizers:
            self._optimizers.append(value)
        self._held.append(value)
        return len(self._held) - 1

    def run(self, whole: bool, step: Callable[[], None] | None = None) -> list[torch.Tensor]:
        """How far some steps move each parameter, which is a whole tensor or only its piece."""
        made: dict[int, Any] = {}
        reader = pickle.Unpickler(io.BytesIO(self._file.getvalue()))  # of what this object has just written

        def load(index: int) -> Any:
            value = self._held[index]
            if id(value) not in made:
                made[id(value)] = self._stand_in(value, whole)
            return made[id(value)]

        reader.persistent_load = load  # type: ignore[method-assign]
        args, kwargs = reader.load()
        params = []
        with _exchanged(self._optimizers, [reader.load() for _ in self._optimizers]), self._apart():
            optimizer = self._optimizers[0]
            for group in optimizer.param_groups:
                del group["params"][_PARAMS_OF_A_GROUP:]
                params += group["params"]
                if isinstance(group.get("lr"), float | int):  # in a warm-up nothing would move
                    group["lr"] = max(group["lr"], 1e-2)
                elif isinstance(group.get("lr"), torch.Tensor):
                    group["lr"].clamp_(min=1e-2)
            stand_ins = [made[key] for key in self._params]
            before = [param.detach().clone() for param in params]
            step = step or functools.partial(bare_step(optimizer), optimizer, *args, **kwargs)
            for number in range(_STEPS):
                values = _values(1 + number, _LOUD).to(self._device)
                for param in stand_ins:
                    param.grad = values[: param.numel()].view(param.shape).clone()
                with _Sandbox(self._real, stand_ins):
                    step()
        return [(param.detach() - old).flatten().cpu() for param, old in zip(params, before, strict=True)]

    def _stand_in(self, value: Any, whole: bool) -> Any:
        if not isinstance(value, torch.Tensor):
            # A step could change a model, as by `zero_grad`, in ways that the sandbox does not see.
            return None if isinstance(value, nn.Module) else value
        like = self._params.get(id(value), self._by_shape.get(value.shape))
        if like is None:
            if value.numel() > _ROWS**4:
                raise TypeError(f"it holds a tensor of shape {tuple(value.shape)}")
            return value.detach().clone()
        shape = _shape(like, whole)
        values = _values(0, 1.0)[: math.prod(shape)].view(shape).to(value.device)
        if value is like:
            param = nn.Parameter(values)
            vars(param).update(vars(like))  # tags that an optimizer may read
            return param
        if type(value) not in (torch.Tensor, nn.Parameter) or not value.is_floating_point():
            raise _Verdict(True)  # quantized state, so the run that it was loaded from has had the trial
        return values.abs()  # state that it made in its constructor, or loaded

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Leave no trace in random numbers, nor in what `torch.compile` has cached."""
        device, state = self._device, random.getstate()
        try:
            with (
                running(self._why),
                torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
                torch.compiler.set_stance("force_eager"),
            ):
                yield
        finally:
            random.setstate(state)


class _Sandbox(TorchDispatchMode):
    """Keeps a step away from the real parameters, from other ranks and from chance."""

    def __init__(self, real: set[int], stand_ins: list[nn.Parameter]) -> None:
        super().__init__()
        self._real, self._stand_ins = real, stand_ins

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = _storages(tree_leaves((args, kwargs)))
        if used & self._real:
            raise LookupError("it reaches the model by another way than its groups")
        if "c10d" in func.namespace:
            # Sharing statistics shows that it knows of shards. Overwriting shards takes them for replicas.
            shards = _storages([each for param in self._stand_ins for each in (param, param.grad)])
            overwrites = used & shards and func.name() in ("c10d::allreduce_", "c10d::broadcast_")
            raise _Verdict(not overwrites, exchanges=True)
        result = func(*args, **(kwargs or {}))
        return result.fill_(1) if torch.Tag.nondeterministic_seeded in func.tags else result


@contextlib.contextmanager
def _exchanged(optimizers: list[Optimizer], miniatures: list[dict[str, Any]]) -> Iterator[None]:
    real = [vars(each) for each in optimizers]
    try:
        for optimizer, attributes in zip(optimizers, miniatures, strict=True):
            optimizer.__dict__ = attributes
        yield
    finally:
        for optimizer, attributes in zip(optimizers, real, strict=True):
            optimizer.__dict__ = attributes


def _for_trial(name: str, value: Any) -> Any:
    if name.startswith("_optimizer_") and name.endswith("_hooks"):
        return collections.OrderedDict()
    return None if name == "found_inf" else value  # a scaler's, with which a fused step does nothing


def _without_closure(argument: Any) -> Any:
    return (lambda: torch.ones(())) if callable(argument) else argument


def _shape(param: torch.Tensor, whole: bool) -> tuple[int, ...]:
    ndim, handle = param.dim(), handle_of(param)
    if whole and handle and not handle.use_orig_params:  # the plain model's optimizer would see these
        ndim = max(1, *map(len, handle.layout.shapes))
    if not ndim:
        return ()
    if not whole:
        return (*[1] * (ndim - 1), _PIECE)
    return (_ROWS, _COLUMNS, *[1] * (ndim - 2)) if ndim > 1 else (_ROWS * _COLUMNS,)


def _values(seed: int, rest: float) -> torch.Tensor:
    """The piece's values lean one way, so that an optimizer that learns its rate makes headway."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(_ROWS * _COLUMNS, generator=generator, dtype=torch.float32, device="cpu")
    return torch.cat([(values[:_PIECE] + 1) * _QUIET, values[_PIECE:] * rest])


def _storages(values: list[Any]) -> set[int]:
    dense = [each for each in values if type(each) is torch.Tensor or isinstance(each, nn.Parameter)]
    return {_torch.storage_id(each) for each in dense if each.layout is torch.strided}
