"""Whether an optimizer fits the parameters that it was given. That needs checking only in its first step."""

import inspect
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._comm.control.channel import Channel
from .._features.summon import DISMISSED
from .._params.placeholder import Placeholder
from .._params.tensor_parallel import was_replaced
from .._runtime.unit import modules_in
from .._storage import tensor_parallel
from .._storage.flat_param import FlatParameter, FlatParamHandle, handle_of
from ..sharded_grad_scaler import ShardedGradScaler
from . import elementwise

#: By name, which covers other libraries' versions, and those that take statistics too seldom for a trial.
_NEED_WHOLE_TENSORS = re.compile(
    r"(?i:adafactor|muon|lbfgs|shampoo|galore|novograd)|(Lamb|LAMB|Lars|LARS|SOAP|CAME|AdamP|SGDP)(?![a-z])"
)
_FITS: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Fit]" = weakref.WeakKeyDictionary()
_WRAPPERS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
#: The names of the parameters that each module had when it was wrapped.
_WRAPPED_WITH: "weakref.WeakKeyDictionary[nn.Module, tuple[str, ...]]" = weakref.WeakKeyDictionary()


class Fit(NamedTuple):
    """An optimizer, as it was when it was found to fit."""

    size: int
    #: Its parameters that were added after wrapping, and so fit only while they are frozen.
    frozen: list[torch.Tensor]
    #: Those of the ranks that must take the same steps.
    channels: set[Channel]


def enrol(wrapper: nn.Module) -> None:
    """Note the parameters of a model that has just been wrapped, which any optimizer may hold."""
    _FITS.clear()
    _WRAPPERS.add(wrapper)
    for module in modules_in(wrapper):
        _WRAPPED_WITH.setdefault(module, tuple(module._parameters.keys()))  # TorchScript's is no dict


def checked_once(optimizer: torch.optim.Optimizer, params: list[torch.Tensor], args: Any, kwargs: Any) -> Fit:
    """`check_fit`, unless nothing has changed since it passed."""
    fit = _FITS.get(optimizer)
    if not fit or fit.size != len(params) or any(param.requires_grad for param in fit.frozen):
        fit = _FITS[optimizer] = check_fit(optimizer, params, args, kwargs)
    return fit


def check_fit(optimizer: torch.optim.Optimizer, params: list[torch.Tensor], args: Any, kwargs: Any) -> Fit:
    """Raises unless `optimizer.step(*args, **kwargs)` would train the parameters as in the plain model."""
    added = dict(_added_after_wrapping())
    for param in params:
        _check_trained(param, added.get(id(param)))
        if handle := handle_of(param):
            _check_shard(optimizer, handle, param)
    handles = list(dict.fromkeys(filter(None, map(handle_of, params))))
    if any(handle.transport.group.size > 1 for handle in handles):
        _check_scaler()
    if elementwise.accepts_shards(optimizer):
        handles = []
    elif not elementwise.is_torchs(optimizer):
        _check_elementwise(optimizer, handles, args, kwargs)
    transports = {each for handle in handles for each in (handle.topology.shards, handle.topology.replicas)}
    channels = {transport.channel for transport in transports if transport}
    return Fit(len(params), [param for param in params if id(param) in added], channels)


def _check_trained(param: torch.Tensor, added_as: str | None) -> None:
    """Refuse a parameter that no backward gives an averaged gradient."""
    if isinstance(param, Placeholder):
        raise RuntimeError(
            "The optimizer was built before the model was wrapped, or from a module inside a unit, so it "
            "holds parameters that are no longer trained. Build it after wrapping from "
            "model.parameters(), or wrap with use_orig_params=True."
        )
    if was_replaced(param):
        raise RuntimeError(
            "The optimizer holds DTensors that wrapping has replaced, so they are no longer trained. "
            "Build it after wrapping."
        )
    if param.grad is None and _is_stand_in(param):
        raise RuntimeError(
            "The optimizer holds stand-ins from summon_full_params or from `params`, which never get a "
            "gradient. Build it from model.parameters(), outside any summon."
        )
    if added_as and param.requires_grad:
        raise RuntimeError(
            f"`{added_as}` was added after wrapping, so its gradient is not averaged and the "
            "ranks would drift apart. Add it before wrapping, or wrap the new module too."
        )


def _is_stand_in(param: torch.Tensor) -> bool:
    return not handle_of(param) and (param in DISMISSED or type(param) is FlatParameter)


def _check_scaler() -> None:
    """An optimizer is not told that a scaler steps it, so look among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        is_torchs = isinstance(caller, torch.amp.GradScaler) and not isinstance(caller, ShardedGradScaler)
        if is_torchs and caller.is_enabled():  # type: ignore[union-attr]
            raise RuntimeError(
                "GradScaler looks for overflows in this rank's shards only, so some ranks would skip a "
                "step that others take. Use fsdp_flat.sharded_grad_scaler.ShardedGradScaler."
            )
        frame = frame.f_back


def _check_elementwise(
    optimizer: torch.optim.Optimizer, handles: list[FlatParamHandle], args: Any, kwargs: Any
) -> None:
    cut = next((handle for handle in handles if True in handle.trainable() and _is_cut(handle)), None)
    if cut and not elementwise.is_elementwise(optimizer, args, kwargs):
        raise RuntimeError(
            f"{type(optimizer).__name__} needs whole tensors: in a trial, it updated a piece differently "
            f"from the whole tensor, as by a norm, a mean or the shape. {_whole_cure(cut)}"
        )


def _is_cut(handle: FlatParamHandle) -> bool:
    return any(group.size > 1 for group in (handle.transport.group, *tensor_parallel.split_groups(handle)))


def _whole_cure(handle: FlatParamHandle) -> str:
    return (
        f"This rank holds only a shard of {handle.label}. Use an elementwise optimizer such as AdamW, or, "
        "with use_orig_params=True, Muon, Adafactor or WholeOptimizer from `fsdp_flat.optim`. "
        f"{elementwise.OPT_OUT}"
    )


def _added_after_wrapping() -> Iterator[tuple[int, str]]:
    """The id and name of each parameter in a wrapped model that is neither sharded nor ignored."""
    seen: set[nn.Module] = set()
    for wrapper in list(_WRAPPERS):
        for path, module in wrapper.named_modules(seen):
            for name in set(module._parameters.keys()).difference(_WRAPPED_WITH.get(module, ())):
                if (param := module._parameters[name]) is not None and handle_of(param) is None:
                    yield id(param), f"{path}.{name}".lstrip(".")


def needs_whole_tensors(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is known to go wrong on shards."""
    kinds = () if elementwise.accepts_shards(optimizer) else type(optimizer).__mro__
    return any(_NEED_WHOLE_TENSORS.search(kind.__name__) for kind in kinds)


def _check_shard(optimizer: torch.optim.Optimizer, handle: FlatParamHandle, param: torch.Tensor) -> None:
    if hasattr(optimizer, "owner_of"):  # one of `fsdp_flat.optim`, which keeps whole tensors
        return
    if needs_whole_tensors(optimizer):
        # LBFGS also steers by the loss, which differs between replicas.
        replicated = isinstance(optimizer, torch.optim.LBFGS) and handle.topology.replicas is not None
        if not handle.use_orig_params or _is_cut(handle) or replicated:
            raise RuntimeError(f"{type(optimizer).__name__} needs whole tensors. {_whole_cure(handle)}")
    for key, value in optimizer.state.get(param, {}).items():
        if handle.use_orig_params and isinstance(value, torch.Tensor) and value.dim():
            index = handle.index_of(param)
            if value.shape == handle.layout.shapes[index] != param.shape:
                raise RuntimeError(
                    f"The optimizer's `{key}` for `{handle.names[index]}` dates from before wrapping, and is "
                    "not sharded. Build the optimizer after wrapping, and load its state with "
                    "optim_state_dict_to_load."
                )
