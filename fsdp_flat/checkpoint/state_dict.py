"""`get_state_dict` and its family, with the arguments and formats of torch's.

These also handle flat parameters and every option. Their `options` are torch's `StateDictOptions`.
All ranks must make each call.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._construction.survey import named_modules
from .._runtime.operations import operation
from .._storage.flat_param import params_of
from .._storage.unreduced import attach_grad
from . import loading, optimizer_loading, raw_state, scattering
from .model import take_state_dict
from .names import Names, uncompiled
from .optimizer import State, check_resting, named_state
from .ranks import is_first
from .values import Form, Kind

if TYPE_CHECKING:
    from torch.distributed.checkpoint.state_dict import StateDictOptions

Optimizers = Optimizer | Iterable[Optimizer]


@operation("get_model_state_dict()")
def get_model_state_dict(
    model: nn.Module, *, submodules: set[nn.Module] | None = None, options: "StateDictOptions | None" = None
) -> dict[str, Any]:
    """The model's state: by default sharded, and sharing the model's memory."""
    names, chosen = Names(model), _checked(options)
    form = _form(names, chosen)
    state = take_state_dict(model, form, None, model.state_dict)
    if not form.kept:
        return {}
    result: Any = collections.OrderedDict((uncompiled(key), value) for key, value in state.items())
    if chosen.ignore_frozen_params:
        for name in filter(names.is_frozen, names.originals):
            result.pop(name, None)
    if submodules:
        prefixes = [
            uncompiled(f"{name}.").lstrip(".")
            for name, m in named_modules(model, every_name=True)
            if m in submodules
        ]
        return {
            key if chosen.keep_submodule_prefixes else key.removeprefix(prefix): value
            for key, value in result.items()
            for prefix in prefixes
            if key.startswith(prefix)
        }
    result._metadata = {uncompiled(f"{k}.")[:-1]: v for k, v in getattr(state, "_metadata", {}).items()}
    return result


@operation("get_optimizer_state_dict()")
def get_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: set[nn.Module] | None = None,
    options: "StateDictOptions | None" = None,
) -> dict[str, Any]:
    """The optimizers' state by parameter name: by default sharded, and sharing their memory.

    For an optimizer that has yet to step, it is the state at step 0, into which DCP can load.
    As in torch, `submodules` leaves optimizer state whole.
    """
    chosen = _checked(options)
    state: dict[str, Any] = {"state": {}, "param_groups": []}
    for optimizer in _listed(optimizers):
        names = Names(model, optimizer)
        check_resting(names.handles, "get_optimizer_state_dict()")
        with _initialized(names, optimizer):
            found = optimizer_state(names, optimizer, _form(names, chosen))
        if found:
            state["state"].update(found["state"])
            state["param_groups"] += found["param_groups"]
        else:
            state = {}
    return _flattened(state) if state and chosen.flatten_optimizer_state_dict else state


@operation("get_state_dict()")
def get_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: set[nn.Module] | None = None,
    options: "StateDictOptions | None" = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The results of `get_model_state_dict` and `get_optimizer_state_dict`."""
    return (
        get_model_state_dict(model, submodules=submodules, options=options),
        get_optimizer_state_dict(model, optimizers, options=options),
    )


@operation("set_model_state_dict()")
def set_model_state_dict(
    model: nn.Module, model_state_dict: Mapping[str, Any], *, options: "StateDictOptions | None" = None
) -> Any:
    """Load whole or sharded state. Returns the missing and the unexpected keys."""
    chosen = _checked(options)
    if chosen.broadcast_from_rank0:
        model_state_dict = scattering.model_state(Names(model), model_state_dict)
    return loading.load_state_dict(
        model, _compiled_keys(model, model_state_dict), chosen.strict, False, False
    )


@operation("set_optimizer_state_dict()")
def set_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    optim_state_dict: Mapping[str, Any],
    *,
    options: "StateDictOptions | None" = None,
) -> None:
    """Load whole or sharded state into all of the optimizers, or into none."""
    for optimizer, loadable in _loadables(model, optimizers, optim_state_dict, _checked(options)):
        optimizer.load_state_dict(loadable)


@operation("set_state_dict()")
def set_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    model_state_dict: Mapping[str, Any],
    optim_state_dict: Mapping[str, Any],
    options: "StateDictOptions | None" = None,
) -> Any:
    """Load the model and the optimizers. If either does not fit, neither changes."""
    loadables = _loadables(model, optimizers, optim_state_dict, _checked(options))
    keys = set_model_state_dict(model, model_state_dict, options=options)
    for optimizer, loadable in loadables:
        optimizer.load_state_dict(loadable)
    return keys


def optimizer_state(names: Names, optimizer: Optimizer, form: Form) -> State:
    raw_state.prepare(optimizer)
    groups = [group["params"] for group in optimizer.param_groups]
    return named_state(names, groups, optimizer.state_dict(), form)


def _checked(options: "StateDictOptions | None") -> "StateDictOptions":
    from torch.distributed.checkpoint.state_dict import StateDictOptions  # slow to import

    options = StateDictOptions() if options is None else options
    if not isinstance(options, StateDictOptions):
        raise TypeError(f"options must be a StateDictOptions, not {options!r}.")
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 needs full_state_dict=True.")
    return options


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)  # type: ignore[list-item]


def _form(names: Names, options: "StateDictOptions") -> Form:
    if not options.full_state_dict:
        return Form(Kind.PIECES, options.cpu_offload)
    return Form(Kind.WHOLE, options.cpu_offload, not options.cpu_offload or is_first(names.groups))


@contextlib.contextmanager
def _initialized(names: Names, optimizer: Optimizer) -> Iterator[None]:
    """Give a new optimizer its state for the context, by a step that changes nothing."""
    has_state = int(bool(optimizer.state))
    for ranks in names.groups:
        has_state = ranks.channel.agree("asked for its optimizer's state", bits=has_state).bits
    if has_state:
        yield
        return
    grads = {param: param.grad for param in params_of(optimizer)}
    rates = [{k: v for k, v in g.items() if k in ("lr", "weight_decay")} for g in optimizer.param_groups]
    try:
        try:
            for param in grads:
                param.grad = None
                if param.requires_grad:
                    attach_grad(param, torch.zeros_like(param))
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group.update({key: value * 0 for key, value in rate.items()})
            optimizer.step()
        finally:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group.update(rate)
            for param, grad in grads.items():
                param.grad = None
                if grad is not None:
                    attach_grad(param, grad)
        _rewind(optimizer)
        yield
    finally:
        optimizer.state.clear()


def _rewind(optimizer: Optimizer) -> None:
    """Undo what a step with no gradient and no learning rate has done to new state."""
    for group in optimizer.param_groups:
        for state in filter(None, map(optimizer.state.get, group["params"])):
            if "step" in state:
                state["step"] *= 0
            if isinstance(optimizer, torch.optim.NAdam):
                state["mu_product"].fill_(1)
            elif isinstance(optimizer, torch.optim.ASGD):
                state["eta"].fill_(group["lr"])
            elif isinstance(optimizer, torch.optim.Rprop):
                state["step_size"].fill_(group["lr"])


def _loadables(
    model: nn.Module, optimizers: Optimizers, saved: Any, options: "StateDictOptions"
) -> list[tuple[Optimizer, State]]:
    if saved and "state" not in saved:
        saved = _unflattened(saved)
    loadables = []
    for optimizer in _listed(optimizers):
        names, groups = Names(model, optimizer), [group["params"] for group in optimizer.param_groups]
        mine = scattering.optimizer_state(names, saved) if options.broadcast_from_rank0 else saved
        loadables.append((optimizer, optimizer_loading.to_load(names, groups, mine, optimizer)))
    return loadables


def _flattened(state: State) -> dict[str, Any]:
    flat = {f"state.{name}.{key}": v for name, each in state["state"].items() for key, v in each.items()}
    for group in state["param_groups"]:
        for name in group["params"]:
            flat |= {f"param_groups.{name}.{key}": v for key, v in group.items() if key != "params"}
    return flat


def _unflattened(flat: Mapping[str, Any]) -> State:
    parts: dict[str, State] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for path, value in flat.items():
        part, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        parts[part][name][key] = value
    groups = [{**options, "params": [name]} for name, options in parts["param_groups"].items()]
    return {"state": dict(parts["state"]), "param_groups": groups}


def _compiled_keys(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put back the levels that `torch.compile` has added to this model's names."""
    prefixes = {uncompiled(f"{name}.")[:-1]: name for name, _ in named_modules(model, every_name=True)}
    if all(clean == name for clean, name in prefixes.items()):
        return state
    renamed: Any = collections.OrderedDict()
    for key, value in state.items():
        module, _, name = key.rpartition(".")
        renamed[f"{prefixes.get(module, module)}.{name}".lstrip(".")] = value
    renamed._metadata = {prefixes.get(k, k): v for k, v in getattr(state, "_metadata", {}).items()}
    return renamed
