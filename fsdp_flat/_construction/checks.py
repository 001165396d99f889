"""What a module must be like to be wrapped. These checks change no value, and need no other rank."""

import itertools
import weakref
from typing import Any

import torch
from torch import nn

from .._comm.options import Options
from .._params.stand_in import ShardedParameter
from .._runtime.unit import Unit, UnitModule, handles_of
from .._storage.flat_param import handle_of
from . import materialize
from .survey import UnitSurvey, named_modules

#: The modules whose wrapper holds some of their tensors. Any other may be wrapped again.
WRAPPED_MODULES: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def check_module(module: Any, policy: object, ignored_modules: set[nn.Module]) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}.")
    if isinstance(module, UnitModule) or module in WRAPPED_MODULES:
        raise ValueError("module is already wrapped. Wrap it once, and use that wrapper.")
    within = {child for each in ignored_modules for child in each._modules.values()}
    if any(isinstance(each, UnitModule) for each in ignored_modules - within):
        raise ValueError("ignored_modules holds a module that is already wrapped. It needs no ignoring.")
    for name, each in () if policy is None else named_modules(module):
        if isinstance(each, UnitModule):
            raise ValueError(
                f"auto_wrap_policy needs a model with no units, but `{name}` is already wrapped. Leave the "
                "policy out to wrap by hand."
            )


def check_inner_units(inner: list[Unit]) -> None:
    """Afterwards, a parameter in these units that has no handle is one that was added to them."""
    for handle in handles_of(inner):
        if handle.bound:
            raise RuntimeError(
                f"A module cannot be wrapped while {handle.label} inside it is gathered. Wrap it outside "
                "forward and summon_full_params, and after reshard()."
            )
        handle.has_moved()  # takes in a parameter that has replaced another


def check_unit(unit: UnitSurvey, options: Options) -> None:
    for claim in unit.own:
        param = claim.param
        if isinstance(param, nn.parameter.UninitializedParameter):
            raise ValueError(f"`{claim.name}` belongs to a lazy module. Run one forward before wrapping.")
        if isinstance(param, ShardedParameter):
            raise ValueError(f"`{claim.name}` is already sharded, by a wrapper that no longer exists.")
        if param._post_accumulate_grad_hooks and not options.use_orig_params:
            raise ValueError(
                f"`{claim.name}` has a hook from register_post_accumulate_grad_hook, which would never run, "
                "as only flat parameters get a gradient. Register it after wrapping, or pass "
                "use_orig_params=True."
            )
        if any(isinstance(slot.module, torch.jit.ScriptModule) for slot in claim.slots):
            raise ValueError(
                f"`{claim.name}` belongs to a TorchScript module, whose weights cannot be exchanged for "
                "gathered ones. Wrap the module that it was made from, or pass it in ignored_modules."
            )
        if param.layout is not torch.strided or type(param.data) is not torch.Tensor:
            raise ValueError(
                f"`{claim.name}` is not a plain dense tensor, so it cannot be flattened. Pass it in "
                "ignored_states."
            )
    for module in unit.on_meta if options.param_init_fn is None else ():
        if materialize.reset_method(module) is None:
            raise AttributeError(
                f"A {type(module).__name__} in `{unit.name or 'the root'}` is on the meta device and has no "
                "reset_parameters(). Give it one, or pass param_init_fn."
            )


def _check_aliases(surveys: list[UnitSurvey]) -> None:
    """Two parameters on one memory, as `b.weight.data = a.weight.data` makes them, would drift apart."""
    claims = [
        claim for unit in surveys for claim in unit.own if claim.param.numel() and not claim.param.is_meta
    ]
    claims.sort(key=lambda claim: claim.param.data_ptr())
    for first, second in itertools.pairwise(claims):
        a, b = first.param, second.param
        # Two that are not contiguous may interleave, as the columns of one matrix do.
        overlap = b.data_ptr() < a.data_ptr() + (a.nbytes if a.is_contiguous() else 1)
        if overlap and a.device == b.device and (a.requires_grad or b.requires_grad):
            raise ValueError(
                f"`{first.name}` and `{second.name}` share memory, but are two parameters, so sharding "
                "would untie them. Tie them as one object (`b.weight = a.weight`), or clone one."
            )


def check_ties(surveys: list[UnitSurvey], options: list[Options]) -> None:
    """A tied weight is gathered one way, so its units must want the same."""
    _check_aliases(surveys)
    owners = {
        id(claim.param): each for unit, each in zip(surveys, options, strict=True) for claim in unit.own
    }
    for unit, mine in zip(surveys, options, strict=True):
        for claim in unit.borrowed:
            handle = handle_of(claim.param)
            theirs = handle.options if handle else owners[id(claim.param)]
            if mine.mixed_precision.param_dtype != theirs.mixed_precision.param_dtype:
                raise ValueError(
                    f"`{claim.name}` is tied to a weight of another unit, whose mixed_precision has another "
                    "param_dtype. Give both units the same, or put both modules in one unit."
                )
