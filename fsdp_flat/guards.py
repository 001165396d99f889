"""Hooks into torch, which refuse or correct what would go wrong on shards.

They are installed when the first model is wrapped, and change nothing for other models.
"""

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _torch, clip, compiling, elementwise, engine
from .bindings import Placeholder
from .capture import Capture
from .comm.channel import Channel
from .errors import ShardedError
from .flat_param import FlatParameter, FlatParamHandle, handle_of, optimizer_params
from .runtime import RUNTIME
from .sharded_grad_scaler import ShardedGradScaler
from .summon import DISMISSED
from .tensor_parallel import split_groups
from .unit import units_in
from .watching import WATCH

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


def watch(wrapper: nn.Module) -> None:
    """Guard a model that has just been wrapped."""
    install()
    _FITS.clear()
    _WRAPPERS.add(wrapper)
    WATCH.enrol(units_in(wrapper))
    for module in wrapper.modules():
        _WRAPPED_WITH.setdefault(module, tuple(module._parameters.keys()))  # TorchScript's is no dict


@functools.cache
def install() -> None:
    compiling.install()
    register_optimizer_step_pre_hook(_check_step)
    ddp: Any = nn.parallel.DistributedDataParallel
    ddp.__init__ = _refusing_shards(ddp.__init__)
    _intercept(clip_grad._get_total_norm, _norm_over_ranks)  # which `clip_grad_norm_` calls
    _intercept(torch.autograd.graph.disable_saved_tensors_hooks, _step_aside)
    _torch.around_backward(engine.start)


def _intercept(decorated: Any, replacement: Callable[..., Any]) -> None:
    """Have a decorated function call `replacement(original, ...)`.

    The function itself stays, so this reaches code that has imported it already, under any name, and
    torch.compile still knows it.
    """
    (cell,) = decorated.__closure__
    cell.cell_contents = functools.wraps(cell.cell_contents)(
        functools.partial(replacement, cell.cell_contents)
    )


def _refusing_shards(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def checked(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        if any(handle_of(param) and name not in ignored for name, param in module.named_parameters()):
            raise ShardedError(
                "DistributedDataParallel would overwrite every rank's shards with the first rank's. A "
                "sharded model averages its own gradients, so use it as it is."
            )
        construct(self, module, *args, **kwargs)

    return checked


def _step_aside(disable: Callable[..., Iterator[None]], error_message: str) -> Iterator[None]:
    """torch.func's grad, vjp and jacrev refuse saved-tensor hooks, so those of running units leave.

    What is saved meanwhile keeps its gathered copy until backward, as any tensor that points there.
    """
    with contextlib.ExitStack() as stack:
        while (top := _torch.saved_tensor_hooks()) and isinstance(getattr(top[0], "__self__", None), Capture):
            hooks = torch.autograd.graph.saved_tensors_hooks(*top)
            hooks.__exit__()
            stack.callback(hooks.__enter__)
        yield from disable(error_message)


def _norm_over_ranks(
    local_norm: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if elementwise.RUNNING:  # in earnest it will cover all ranks, and so not depend on the pieces
        return torch.ones(())
    owners = {_place(param.grad): param for param in optimizer_params() if param.grad is not None}
    places = [_place(grad) for grad in tensors] if owners else []
    if owners.keys().isdisjoint(places):
        return local_norm(tensors, norm_type, error_if_nonfinite, foreach)
    params = [
        owners[at] if at in owners else _holding(grad) for at, grad in zip(places, tensors, strict=True)
    ]
    norm = clip.total_norm(params, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"clip_grad_norm_ found a non-finite norm over all ranks, {norm}, and cannot clip it."
        )
    return norm


def _place(grad: torch.Tensor) -> Hashable:
    """Equal for a gradient and its `.data`, `detach()` or `flatten()`, even if it is empty."""
    if type(grad) is not torch.Tensor or grad.layout is not torch.strided or grad.is_nested:
        return id(grad)
    return _torch.storage_id(grad), grad.storage_offset(), grad.numel()


def _holding(grad: torch.Tensor) -> torch.Tensor:
    """Stands for the unsharded parameter that has this gradient."""
    param = grad.detach()
    param.grad = grad
    return param


def _check_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if elementwise.RUNNING:
        return None
    params = [param for group in optimizer.param_groups for param in group["params"]]
    # Another model may step on a thread of its own, or between a sharded forward and its backward.
    if sharded := any(map(handle_of, params)):
        RUNTIME.settle()
        if WATCH.handles:  # an optimizer takes its fast path for plain parameters only
            WATCH.stop(WATCH.handles)
    fit = _FITS.get(optimizer)
    if not fit or fit.size != len(params) or (fit.frozen and any(p.requires_grad for p in fit.frozen)):
        fit = _FITS[optimizer] = check_fit(optimizer, params, *args[1:], **kwargs)
    if not sharded:
        return None
    if fit.channels:  # a rank that skips a step, or takes another, leaves its shards behind the others'
        rate = optimizer.param_groups[0].get("lr")
        action = (
            f"stepped an optimizer with lr={rate:g}" if isinstance(rate, float) else "stepped an optimizer"
        )
        for channel in fit.channels:
            channel.note_on(id(next(filter(handle_of, params))), action)
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    if not callable(closure):
        _check_gradients(params)
        return None

    def checked() -> Any:
        """The closure may run the backward that averages what `no_sync` has held back."""
        loss = closure()
        _check_gradients(params)
        return loss

    return ((args[0], checked), kwargs) if len(args) == 2 else (args, {**kwargs, "closure": checked})


def _check_gradients(params: list[torch.Tensor]) -> None:
    for param in params:
        if handle := handle_of(param):
            clip.check_reduced(handle, param, "optimizer.step()")
            if handle.holders:
                raise RuntimeError(
                    f"optimizer.step() cannot run during the forward or backward of {handle.label}. Call it "
                    "from the training loop, after backward() has returned."
                )


def check_fit(
    optimizer: torch.optim.Optimizer, params: list[torch.Tensor], /, *args: Any, **kwargs: Any
) -> Fit:
    """What needs checking only in an optimizer's first step, which has these arguments."""
    added = dict(_added_after_wrapping())
    scaled_locally = any(
        isinstance(caller, torch.amp.GradScaler)
        and caller.is_enabled()
        and not isinstance(caller, ShardedGradScaler)
        for caller in _callers()
    )
    for param in params:
        if isinstance(param, Placeholder):
            raise RuntimeError(
                "The optimizer was built before the model was wrapped, or from a module inside a unit, so it "
                "holds parameters that are no longer trained. Build it after wrapping from "
                "model.parameters(), or wrap with use_orig_params=True."
            )
        if (
            param.grad is None
            and not handle_of(param)
            and (param in DISMISSED or type(param) is FlatParameter)
        ):
            raise RuntimeError(
                "The optimizer holds stand-ins from summon_full_params or from `params`, which never get a "
                "gradient. Build it from model.parameters(), outside any summon."
            )
        if id(param) in added and param.requires_grad:
            raise RuntimeError(
                f"`{added[id(param)]}` was added after wrapping, so its gradient is not averaged and the "
                "ranks would drift apart. Add it before wrapping, or wrap the new module too."
            )
        if handle := handle_of(param):
            _check_shard(optimizer, handle, param)
            if scaled_locally and handle.transport.group.size > 1:
                raise RuntimeError(
                    "GradScaler looks for overflows in this rank's shards only, so some ranks would skip a "
                    "step that others take. Use fsdp_flat.sharded_grad_scaler.ShardedGradScaler."
                )
    handles = list(dict.fromkeys(filter(None, map(handle_of, params))))
    if elementwise.accepts_shards(optimizer):
        handles = []
    elif not type(optimizer).__module__.startswith("torch.optim."):
        _check_elementwise(optimizer, handles, args, kwargs)
    transports = {each for handle in handles for each in (handle.topology.shards, handle.topology.replicas)}
    channels = {transport.channel for transport in transports if transport}
    return Fit(len(params), [param for param in params if id(param) in added], channels)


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
    return any(group.size > 1 for group in (handle.transport.group, *split_groups(handle)))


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


def _callers() -> Iterator[object]:
    """The objects whose methods are running. An optimizer is not told that a scaler steps it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step":
            yield frame.f_locals.get("self")
        frame = frame.f_back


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
