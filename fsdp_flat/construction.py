"""Turns a module into units. Everything is checked, here and between ranks, before it is touched."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import materialize
from .api import MixedPrecision
from .bindings import Bindings, Placeholder
from .comm import Group, Transport, group_for
from .comm.segments import rounded
from .flat_param import FlatParamHandle, handle_of, layout_for
from .options import Options
from .precision import Buffers
from .runtime import RUNTIME
from .selection import select_units
from .survey import Claim, UnitSurvey, join_names, named_modules, survey
from .topology import Topology, build_topology, choose_device, given_groups
from .unit import Unit, UnitModule, wrappers_in

FLAT_PARAM = "_flat_param"
_WRAPPED_MODULES: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_last_model_number = 0


def build(
    module: nn.Module,
    arguments: dict[str, Any],
    policy: object,
    ignored: tuple[set[nn.Module], set[nn.Parameter]],
    make_wrapper: Callable[[Unit], UnitModule],
) -> Unit:
    """Wrap the modules that `policy` selects, and return the root's unit. All ranks must call it."""
    _check_module(module, policy, ignored[0])
    root_options = Options.resolve(arguments)
    for wrapper in wrappers_in(module):  # what an inner unit ignores stays ignored
        ignored[0].update(wrapper._unit.ignored[0])
        ignored[1].update(wrapper._unit.ignored[1])
    selected = {} if policy is None else _select(module, policy, arguments, root_options, ignored)
    surveys = survey(module, selected, *ignored)
    options = [*selected.values(), root_options]
    devices = _choose_devices(module, surveys, options)
    for unit_survey, unit_options in zip(surveys, options, strict=True):
        _check_unit(unit_survey, unit_options, ignored[1])
    _check_ties(surveys, options)

    RUNTIME.settle()
    number = _compare_ranks(surveys, options, devices[-1])
    topologies = _build_topologies(options, devices)
    wrappers: dict[nn.Module, UnitModule] = {}
    with contextlib.ExitStack() as reservations:
        for transport, nbytes in _sizes(surveys, options, topologies).items():
            reservations.enter_context(transport.reserve(nbytes))
        for unit_survey, unit_options, topology in zip(surveys, options, topologies, strict=True):
            for parent, name in unit_survey.inner:
                parent._modules[name] = wrappers.get(parent._modules[name], parent._modules[name])  # type: ignore[arg-type]
            unit = _build_unit(unit_survey, unit_options, topology, ignored)
            if unit.module is not module:
                wrappers[unit.module] = make_wrapper(unit)
    _name_units(unit, number)
    return unit


def _check_module(module: Any, policy: object, ignored_modules: set[nn.Module]) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}.")
    if isinstance(module, UnitModule) or module in _WRAPPED_MODULES:
        raise ValueError("module is already wrapped. Wrap it once, and use that wrapper.")
    if any(isinstance(each, UnitModule) for each in ignored_modules):
        raise ValueError("ignored_modules holds a module that is already wrapped. It needs no ignoring.")
    for name, each in named_modules(module):
        if policy is not None and isinstance(each, UnitModule):
            raise ValueError(
                f"auto_wrap_policy needs a model with no units, but `{name}` is already wrapped. Leave the "
                "policy out to wrap by hand."
            )


def _select(
    module: nn.Module,
    policy: object,
    arguments: dict[str, Any],
    root: Options,
    ignored: tuple[set[nn.Module], set[nn.Parameter]],
) -> dict[nn.Module, Options]:
    """The inner units and their options, children first."""
    precision = root.mixed_precision
    lowered = precision.param_dtype is not None or precision.buffer_dtype is not None
    exempt = tuple(precision._module_classes_to_ignore) if lowered else ()
    selected = {}
    for unit, given in select_units(module, policy, *ignored, arguments, always=exempt).items():
        if unknown := given.keys() - arguments.keys():
            raise TypeError(
                f"auto_wrap_policy cannot set {sorted(unknown)} for a unit, only {sorted(arguments)}."
            )
        options = (
            root if all(given[key] is value for key, value in arguments.items()) else Options.resolve(given)
        )
        if isinstance(unit, exempt):
            options = dataclasses.replace(options, mixed_precision=MixedPrecision(), precision_island=True)
        selected[unit] = options
    return selected


def _choose_devices(
    module: nn.Module, surveys: list[UnitSurvey], options: list[Options]
) -> list[torch.device]:
    """A unit that does not say where it computes follows the model as a whole."""
    inner = [wrapper._unit.topology.device for wrapper in wrappers_in(module)]
    found = {claim.param.device for unit in surveys for claim in unit.own}
    default = choose_device(options[-1], found or set(inner[:1]))
    return [
        default if each.device_id == options[-1].device_id else choose_device(each, set()) for each in options
    ]


def _check_unit(unit: UnitSurvey, options: Options, ignored: set[nn.Parameter]) -> None:
    for claim in unit.own:
        param = claim.param
        if isinstance(param, nn.parameter.UninitializedParameter):
            raise ValueError(f"`{claim.name}` belongs to a lazy module. Run one forward before wrapping.")
        if isinstance(param, Placeholder):
            raise ValueError(f"`{claim.name}` is already sharded, by a wrapper that no longer exists.")
        if param.layout is not torch.strided or type(param.data) is not torch.Tensor:
            raise ValueError(
                f"`{claim.name}` is not a plain dense tensor, so it cannot be flattened. Pass it in "
                "ignored_states."
            )
    for module in unit.modules if options.param_init_fn is None else ():
        if materialize.has_meta(module, ignored) and materialize.reset_method(module) is None:
            raise AttributeError(
                f"A {type(module).__name__} in `{unit.name or 'the root'}` is on the meta device and has no "
                "reset_parameters(). Give it one, or pass param_init_fn."
            )


def _check_ties(surveys: list[UnitSurvey], options: list[Options]) -> None:
    """A tied weight is gathered one way, so its units must want the same."""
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


def _compare_ranks(surveys: list[UnitSurvey], options: list[Options], device: torch.device) -> int:
    """Refuse ranks whose models or options differ. Returns a number for the model that they share."""
    global _last_model_number
    facts = [f"a model on {device.type}"]
    for unit, each in zip(surveys[::-1], options[::-1], strict=True):
        where = f"the unit `{unit.name}`" if unit.name else "the root unit"
        if each is not options[-1] or not unit.name:
            facts += [f"{name}={value} for {where}" for name, value in each.shared().items()]
    facts += [f"{len(surveys)} units from its auto_wrap_policy"]
    for unit in surveys:
        facts.append(f"a unit that wraps `{unit.name or 'the root'}`")
        for claim in unit.own:
            kind = "trainable" if claim.param.requires_grad else "frozen"
            form = f"shape {tuple(claim.param.shape)}, dtype {claim.param.dtype}"
            facts.append(f"a {kind} parameter `{claim.name}` of {form}")
        facts += [f"a tied parameter `{claim.name}`" for claim in unit.borrowed]
    digest = hashlib.sha256("\n".join(facts).encode()).digest()
    groups, problem = [group_for(each, device) for each in given_groups(options[-1])], None
    for group in groups:  # each group passes on what the one before has found
        said = group.channel.agree("wrapped a model", value=(digest, _last_model_number, problem)).values
        _last_model_number = max(number for _, number, _ in said)
        problem = min((found for _, _, found in said if found), default=None)
        if problem is None and len({each for each, _, _ in said}) > 1:
            problem = _first_difference(group, facts)
    if problem is not None:
        raise ValueError(
            f"The ranks differ: {problem}. All ranks must wrap the same model with the same options."
        )
    _last_model_number += 1
    return _last_model_number


def _first_difference(group: Group, facts: list[str]) -> str:
    said = group.channel.agree("described its model", value="\n".join(facts)).values
    first, second = sorted(said, key=lambda text: said[text] & -said[text])[:2]
    pairs = itertools.zip_longest(first.split("\n"), second.split("\n"), fillvalue="no more parameters")
    one, other = next(pair for pair in pairs if pair[0] != pair[1])
    name = group.channel.name_ranks
    return f"on {name(said[first])} there is {one}, but on {name(said[second])} there is {other}"


def _build_topologies(options: list[Options], devices: list[torch.device]) -> list[Topology]:
    built: dict[int, Topology] = {}
    for each, device in zip(options, devices, strict=True):
        if id(each) not in built:
            built[id(each)] = build_topology(each, device)
    return [built[id(each)] for each in options]


def _sizes(
    surveys: list[UnitSurvey], options: list[Options], topologies: list[Topology]
) -> dict[Transport, int]:
    sizes: dict[Transport, int] = collections.Counter()
    for unit, each, topology in zip(surveys, options, topologies, strict=True):
        for claims in unit.flat_params():
            params = [claim.param for claim in claims]
            layout = layout_for(params, topology.shards.group.size, each.mixed_precision.param_dtype)
            sizes[topology.shards] += rounded(layout.numel * params[0].dtype.itemsize)
    return sizes


def _build_unit(
    unit: UnitSurvey, options: Options, topology: Topology, ignored: tuple[set[nn.Module], set[nn.Parameter]]
) -> Unit:
    materialize.materialize(unit.modules, ignored[1], topology.device, options.param_init_fn)
    buffers = materialize.move_buffers(unit.modules, topology.device)
    materialize.synchronize(
        [claim.param for claim in unit.own], buffers, topology, options.sync_module_states
    )
    kept = [
        _flatten(claims, unit.module, number, options, topology)
        for number, claims in enumerate(unit.flat_params())
    ]
    borrowed: dict[FlatParamHandle, None] = {}
    for claim in unit.borrowed:
        handle = handle_of(claim.param)
        bindings = handle.bindings() if handle else None
        assert handle is not None and bindings is not None
        for slot in claim.slots:
            bindings.add(handle.index_of(claim.param), slot)
        bindings.rest()
        borrowed[handle] = None
    _WRAPPED_MODULES.add(unit.module)
    children: list[Any] = [parent._modules[name]._unit for parent, name in unit.inner]  # type: ignore[union-attr]
    lowered = Buffers(unit.modules, options.mixed_precision.buffer_dtype)
    own: list[Any] = [bindings.owner for bindings in kept]
    return Unit(unit.module, options, topology, own, list(borrowed), children, lowered, ignored)


def _flatten(
    claims: list[Claim], module: nn.Module, number: int, options: Options, topology: Topology
) -> Bindings:
    originals, names = [claim.param for claim in claims], [claim.name for claim in claims]
    handle = FlatParamHandle(originals, names, options, topology)
    bindings = Bindings(originals, names, handle)
    handle.bindings = weakref.ref(bindings)
    if not options.use_orig_params:
        bindings.hide(module, f"{FLAT_PARAM}_{number}" if number else FLAT_PARAM, handle.flat_param)
    for index, claim in enumerate(claims):
        for slot in claim.slots:
            bindings.add(index, slot)
    bindings.rest()
    return bindings


def _name_units(root: Unit, number: int) -> None:
    """Name units and parameters as seen from `root`, also those that were wrapped before it."""
    units = [("", root)]
    names: dict[int, str] = {}
    for name, module in named_modules(root.module):
        if isinstance(module, UnitModule):
            units.append((name, module._unit))
        for key, param in module._parameters.items():
            names.setdefault(id(vars(module).get(key) if param is None else param), join_names(name, key))
    for name, unit in units:
        unit.label = f"`{name}` of model {number}" if name else f"the root of model {number}"
        for handle in unit.own:
            handle.label = unit.label
            handle.names[:] = [
                names.get(id(p), old) for p, old in zip(handle.originals, handle.names, strict=True)
            ]
