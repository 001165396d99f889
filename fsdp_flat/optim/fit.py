"""Whether an optimizer fits the parameters that it was given. That needs checking only when they change."""

import functools
import inspect
import re
import weakref
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from .._base import _torch
from .._comm.control.channel import Channel
from .._features.summon import DISMISSED
from .._params.place import Place, Sharded, is_hidden
from .._params.stand_in import ShardedValue
from .._params.tensor_parallel import was_replaced
from .._storage.flat_param import FlatParameter, FlatParamHandle, handle_of
from .._storage.tensor_parallel import split_groups

CURE = (
    "Use an elementwise optimizer such as AdamW, or, with use_orig_params=True, Muon, Adafactor or "
    "WholeOptimizer from `fsdp_flat.optim`. If it is meant to run on shards, set "
    "`optimizer.accepts_shards = True`."
)
#: By name, which covers torch's own, and those whose statistics lie in kernels that no watch sees into.
_NEED_WHOLE_TENSORS = re.compile(
    r"(?i:adafactor|muon|lbfgs|shampoo|galore|novograd|zeroredundancy)"
    r"|(Lamb|LAMB|Lars|LARS|SOAP|CAME|AdamP|SGDP)(?![a-z])"
)
_FITS: "weakref.WeakKeyDictionary[Optimizer, Fit]" = weakref.WeakKeyDictionary()


class Fit(NamedTuple):
    """An optimizer, as it was when it was found to fit."""

    size: int
    accepts_shards: bool
    handles: list[FlatParamHandle]
    #: Those of the ranks that must take the same steps.
    channels: set[Channel]
    #: The same object for all optimizers of the same parameters.
    subject: frozenset[int]
    #: The parameters on which its steps are to be watched.
    watched: dict[torch.Tensor, Place]


def forget() -> None:
    """A model has been wrapped, whose parameters any optimizer may hold."""
    _FITS.clear()


def checked_once(optimizer: Optimizer, params: list[torch.Tensor]) -> Fit:
    """Raises unless the optimizer could train the parameters as in the plain model."""
    fit = _FITS.get(optimizer)
    if not fit or (fit.size, fit.accepts_shards) != (len(params), accepts_shards(optimizer)):
        with _torch.without_torch_function():
            fit = _FITS[optimizer] = _check(optimizer, params)
    return fit


def refusal(kind: type, finding: str, wrote: bool) -> Exception:
    """For a step in which a `Watch` has found something."""
    outcome = "Some weights have taken this step already." if wrote else "No weight has changed."
    return RuntimeError(f"{kind.__name__} needs whole tensors: it took {finding}. {outcome} {CURE}")


def accepts_shards(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "accepts_shards", False))


def is_torchs(optimizer: Optimizer) -> bool:
    """torch's own steps are known, and need no watching."""
    return inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    """Whether it is known to go wrong on shards."""
    kinds = () if accepts_shards(optimizer) else type(optimizer).__mro__
    return any(_NEED_WHOLE_TENSORS.search(kind.__name__) for kind in kinds)


def _check(optimizer: Optimizer, params: list[torch.Tensor]) -> Fit:
    for param in params:
        _check_trained(param)
    owners = {param: handle for param in params if (handle := handle_of(param))}
    places = {param: handle.place_of(param) for param, handle in owners.items()}
    handles, trusted = list(dict.fromkeys(owners.values())), accepts_shards(optimizer)
    for handle in handles if needs_whole_tensors(optimizer) else ():
        # LBFGS also steers by the loss, which differs between replicas.
        replicated = isinstance(optimizer, torch.optim.LBFGS) and handle.topology.replicas is not None
        if not handle.use_orig_params or _is_cut(handle) or replicated:
            raise RuntimeError(
                f"{type(optimizer).__name__} needs whole tensors, but this rank holds only a shard of "
                f"{handle.label}. {CURE}"
            )
    for param, place in () if hasattr(optimizer, "owner_of") else places.items():  # that keeps whole tensors
        _check_state(optimizer.state.get(param, {}), param, place)
    transports = {each for handle in handles for each in (handle.topology.shards, handle.topology.replicas)}
    channels = {transport.channel for transport in transports if transport and not trusted}
    cut = set() if trusted or is_torchs(optimizer) else set(filter(_is_cut, handles))
    watched = {param: place for param, place in places.items() if owners[param] in cut}
    return Fit(len(params), trusted, handles, channels, _shared(frozenset(map(id, places))), watched)


@functools.lru_cache(16)
def _shared(ids: frozenset[int]) -> frozenset[int]:
    return ids


def _check_trained(param: torch.Tensor) -> None:
    """Refuse a parameter that no backward gives an averaged gradient."""
    if isinstance(param, Sharded) and is_hidden(param):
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
    if param.grad is None and not handle_of(param) and (param in DISMISSED or type(param) is FlatParameter):
        raise RuntimeError(
            "The optimizer holds stand-ins from summon_full_params or from `params`, which never get a "
            "gradient. Build it from model.parameters(), outside any summon."
        )


def _is_cut(handle: FlatParamHandle) -> bool:
    return any(group.size > 1 for group in (handle.transport.group, *split_groups(handle)))


def _check_state(state: dict[str, object], param: torch.Tensor, place: Place) -> None:
    for key, value in state.items():
        if type(value) is ShardedValue:  # a constructor made it, as by `zeros_like`
            state[key] = value.to_local()
        elif isinstance(value, torch.Tensor) and value.dim() and value.shape == place.shape != param.shape:
            raise RuntimeError(
                f"The optimizer's `{key}` for {place.name} dates from before wrapping, and is not sharded. "
                "Build the optimizer after wrapping, and load its state with optim_state_dict_to_load."
            )
