"""Turns a module into units. Everything is checked, here and between ranks, before it is touched."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._base import _torch
from .._base.checksum import checksum
from .._base.collector import collector_paused
from .._comm import Group, Transport, group_for
from .._comm.options import Options, resolve_ignored
from .._comm.outcomes import share_outcome, together
from .._comm.topology import Topology, build_topology, choose_device, given_groups, waiting_groups
from .._params.bindings import Bindings
from .._runtime import access
from .._runtime.operations import operation
from .._runtime.passes import Backward
from .._runtime.precision import Buffers
from .._runtime.unit import Unit, UnitModule, units_in
from .._storage.flat_param import FlatParamHandle, handle_of, layout_for
from . import checks, materialize, tensor_parallel
from .comparison import compare_ranks
from .selection import full_precision_classes, select_units
from .survey import Claim, UnitSurvey, flat_key, join_names, named_modules, own_parameters, survey

Ignored = tuple[set[nn.Module], set[nn.Parameter]]


@dataclasses.dataclass
class _Plan:
    """What this rank would make of a module. The lists have an entry for each unit, the root last."""

    surveys: list[UnitSurvey]
    options: list[Options]
    devices: list[torch.device]
    ignored: Ignored
    #: The tensor-parallel groups.
    tp_groups: list[dist.ProcessGroup]


@operation("wrapping a model")
def build(
    module: nn.Module,
    arguments: dict[str, Any],
    policy: object,
    to_ignore: tuple[Any, Any],
    make_wrapper: Callable[[Unit], UnitModule],
) -> Unit:
    """Wrap the modules that `policy` selects, and return the root's unit. All ranks must call it."""
    with collector_paused(), contextlib.ExitStack() as stack:
        try:
            plan = stack.enter_context(_planned(module, arguments, policy, resolve_ignored(*to_ignore)))
        except Exception as error:
            share_outcome(waiting_groups(module, arguments), "wrapped a model", error)
            raise
        groups = [group_for(each, plan.devices[-1]) for each in given_groups(plan.options[-1])]
        share_outcome(groups, "wrapped a model", None)
        number = compare_ranks(groups, plan.surveys, plan.options, plan.devices[-1], any(plan.ignored))
        root = _build_units(plan, groups, make_wrapper)
    _name_units(root, number)
    return root


@contextlib.contextmanager
def _planned(
    module: nn.Module, arguments: dict[str, Any], policy: object, ignored: Ignored
) -> Iterator[_Plan]:
    """Make all checks that need no other rank. Inside the context, `DTensor`s have plain stand-ins."""
    checks.check_module(module, policy, ignored[0])
    root_options = Options.resolve(arguments)
    root_options.check_groups()
    inner = units_in(module)
    checks.check_inner_units(inner)
    for unit in inner:  # what an inner unit ignores stays ignored
        ignored[0].update(unit.ignored[0])
        ignored[1].update(unit.ignored[1])
    # An ignored module may hold a unit, whose parameters others may be tied to.
    ignored[1].difference_update([param for param in ignored[1] if handle_of(param)])
    selected = {} if policy is None else _select(module, policy, arguments, root_options, ignored)
    groups = dict.fromkeys(
        group for each in (*selected.values(), root_options) for group in given_groups(each)
    )
    with tensor_parallel.localized(module, ignored[1], groups) as tp_groups:
        surveys = survey(module, selected, *ignored)
        options = [
            _for_additions(unit.existing, root_options)
            if unit.existing
            else selected.get(unit.module, root_options)
            for unit in surveys
        ]
        devices = _choose_devices(inner, surveys, options)
        for unit_survey, unit_options in zip(surveys, options, strict=True):
            checks.check_unit(unit_survey, unit_options)
        checks.check_ties(surveys, options)
        yield _Plan(surveys, options, devices, ignored, tp_groups)


def _for_additions(unit: Unit, root: Options) -> Options:
    """Additions to a unit are sharded and cast like the rest of it, and initialised as the root says."""
    return dataclasses.replace(
        unit.options,
        device_id=unit.topology.device,
        param_init_fn=root.param_init_fn,
        sync_module_states=root.sync_module_states,
    )


def _build_units(plan: _Plan, groups: list[Group], make_wrapper: Callable[[Unit], UnitModule]) -> Unit:
    distinct = {
        id(each): (each, device)
        for unit, each, device in zip(plan.surveys, plan.options, plan.devices, strict=True)
        if not unit.existing
    }
    whole_bytes = _whole_bytes(plan)
    built = {key: build_topology(*each, whole_bytes) for key, each in distinct.items()}
    topologies = [
        unit.existing.topology if unit.existing else built[id(each)]
        for unit, each in zip(plan.surveys, plan.options, strict=True)
    ]
    alike, with_grads = _compare_start(plan, groups)
    grads = {param: param.grad for param in with_grads}
    wrappers: dict[nn.Module, UnitModule] = {}
    with contextlib.ExitStack() as reservations:
        for transport, sizes in _sizes(plan, topologies).items():
            reservations.enter_context(transport.reserve(sizes))
        for unit_survey, options, topology in zip(plan.surveys, plan.options, topologies, strict=True):
            for parent, name in unit_survey.inner:
                parent._modules[name] = wrappers.get(parent._modules[name], parent._modules[name])  # type: ignore[arg-type]
            if alike:
                materialize.move_buffers(unit_survey.modules, topology.device)
            else:
                _initialize(unit_survey, options, topology, plan.ignored, groups)
            unit = _build_unit(unit_survey, options, topology, plan)
            if unit_survey is not plan.surveys[-1] and not unit_survey.existing:
                wrappers[unit.module] = make_wrapper(unit)
    if grads:  # which a plain model would add to
        backward = Backward()
        with _torch.without_torch_function():
            for handle in dict.fromkeys(filter(None, map(handle_of, grads))):
                backward.average(handle, [grads.pop(param, None) for param in handle.originals])
            backward.finish()
    return unit


def _compare_start(plan: _Plan, groups: list[Group]) -> tuple[bool, list[nn.Parameter]]:
    """Whether all ranks have values, and the same ones, and the parameters that have a gradient on any."""
    root = given_groups(plan.options[-1])
    ready = not any(
        options.sync_module_states or given_groups(options) != root or unit.on_meta
        for unit, options in zip(plan.surveys, plan.options, strict=True)
    )
    params = [claim.param for unit in plan.surveys for claim in unit.own]
    value = checksum(params if any(group.size > 1 for group in groups) else []) if ready else None
    bits = sum(1 << index for index, param in enumerate(params) if param.grad is not None)
    for group in groups:
        said = group.channel.agree("compared its initial values", value=value, bits=bits)
        value, bits = value if len(said.values) == 1 else None, said.bits
    return value is not None, [param for index, param in enumerate(params) if bits >> index & 1]


def _initialize(
    unit: UnitSurvey, options: Options, topology: Topology, ignored: Ignored, groups: list[Group]
) -> None:
    with together(groups, f"initialised `{unit.name or 'the root'}`"):
        materialize.materialize(unit.modules, ignored[1], topology.device, options.param_init_fn)
        buffers = materialize.move_buffers(unit.modules, topology.device)
    materialize.synchronize(
        [claim.param for claim in unit.own], buffers, topology, options.sync_module_states
    )


def _select(
    module: nn.Module, policy: object, arguments: dict[str, Any], root: Options, ignored: Ignored
) -> dict[nn.Module, Options]:
    """The inner units and their options, children first."""
    exempt = full_precision_classes(root.mixed_precision)
    selected = {}
    for unit, given in select_units(module, policy, *ignored, arguments, always=exempt).items():
        selected[unit] = root.for_unit(arguments, given, full_precision=isinstance(unit, exempt))
        selected[unit].check_groups()
    return selected


def _choose_devices(
    inner: list[Unit], surveys: list[UnitSurvey], options: list[Options]
) -> list[torch.device]:
    """A unit that does not say where it computes follows the model as a whole."""
    found = {claim.param.device for unit in surveys if not unit.existing for claim in unit.own}
    default = choose_device(options[-1], found or {unit.topology.device for unit in inner[:1]})
    return [
        default if each.device_id == options[-1].device_id else choose_device(each, set()) for each in options
    ]


def _whole_bytes(plan: _Plan) -> list[int]:
    """The size of each flat parameter, and of its cast if it has one, before padding."""
    sizes = []
    for unit, options in zip(plan.surveys, plan.options, strict=True):
        for claims in unit.flat_params():
            numel = sum(claim.param.numel() for claim in claims)
            dtypes = {claims[0].param.dtype, options.mixed_precision.param_dtype}
            sizes += [numel * dtype.itemsize for dtype in dtypes if dtype]
    return sizes


def _sizes(plan: _Plan, topologies: list[Topology]) -> dict[Transport, list[int]]:
    sizes = collections.defaultdict(list)
    for unit, each, topology in zip(plan.surveys, plan.options, topologies, strict=True):
        for claims in unit.flat_params():
            params = [claim.param for claim in claims]
            layout = layout_for(params, topology.shards.group.size, each.mixed_precision.param_dtype)
            sizes[topology.shards].append(layout.numel * params[0].dtype.itemsize)
    return sizes


def _build_unit(unit: UnitSurvey, options: Options, topology: Topology, plan: _Plan) -> Unit:
    whole_bytes = sum(claim.param.nbytes for claim in unit.own)
    children = unit.children()
    topology = tensor_parallel.spread(
        [claim.param for claim in unit.own], topology, plan.tp_groups, [child.topology for child in children]
    )
    kept = [
        _flatten(claims, unit.module, number, options, topology)
        for number, claims in enumerate(unit.flat_params(), len(unit.existing.own) if unit.existing else 0)
    ]
    materialize.return_memory(whole_bytes)
    borrowed: dict[FlatParamHandle, None] = {}
    for claim in unit.borrowed:
        handle = handle_of(claim.param)
        bindings = handle.bindings() if handle else None
        assert handle is not None and bindings is not None
        for slot in claim.slots:
            bindings.add(handle.index_of(claim.param), slot)
        bindings.rest()
        borrowed[handle] = None
    own: list[Any] = [bindings.owner for bindings in kept]
    buffer_dtype = options.mixed_precision.buffer_dtype
    if own or borrowed or (buffer_dtype and any(module._buffers for module in unit.modules)):
        checks.WRAPPED_MODULES.add(unit.module)
    if unit.existing:
        unit.existing.extend(own, list(borrowed), children)
    built = unit.existing or Unit(
        unit.module,
        options,
        topology,
        own,
        list(borrowed),
        children,
        Buffers(unit.modules, buffer_dtype),
        plan.ignored,
    )
    access.connect(built)
    return built


def _flatten(
    claims: list[Claim], module: nn.Module, number: int, options: Options, topology: Topology
) -> Bindings:
    originals, names = [claim.param for claim in claims], [claim.name for claim in claims]
    handle = FlatParamHandle(originals, names, options, topology)
    bindings = tensor_parallel.bindings_for(originals, names, handle)
    handle.bindings = weakref.ref(bindings)
    if not options.use_orig_params:
        bindings.hide(module, flat_key(number), handle.flat_param)
    for index, claim in enumerate(claims):
        for slot in claim.slots:
            bindings.add(index, slot)
    bindings.rest()
    handle.make_stand_ins()
    return bindings


def _name_units(root: Unit, number: int) -> None:
    """Name units and parameters as seen from `root`, also those that were wrapped before it."""
    units = [("", root)]
    names: dict[int, str] = {}
    for name, module in named_modules(root.module):
        if isinstance(module, UnitModule):
            units.append((name, module._unit))
        for key, param in own_parameters(module):
            names.setdefault(id(param), join_names(name, key))
    for name, unit in units:
        unit.additions.accept()
        unit.label = f"`{name}` of model {number}" if name else f"the root of model {number}"
        for handle in unit.own:
            handle.label = unit.label
            handle.names[:] = [
                names.get(id(p), old) for p, old in zip(handle.originals, handle.names, strict=True)
            ]
