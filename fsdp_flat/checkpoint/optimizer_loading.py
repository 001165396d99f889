"""From optimizer state under the plain model's names to what this rank's optimizer loads."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._base.collector import collector_paused
from .._comm.outcomes import together
from .._construction.survey import FLAT_PARAM
from .._storage.flat_param import FlatParamHandle
from ..api import OptimStateKeyType
from ..errors import ShardedError
from . import _torch, raw_state
from .names import Names, Place
from .optimizer import State, check_resting
from .piece_tensor import PieceTensor
from .ranks import pack, spans_world
from .values import Extent, as_shard

# The state of torch's optimizers that is one number for a parameter, whatever its shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class _Given(NamedTuple):
    """The saved state of one original, found to fit."""

    name: str
    place: Place | None
    state: State
    #: This rank's part of the values that are cut. It keeps the others whole.
    extents: dict[Any, Extent]


@collector_paused()
def to_load(
    names: Names,
    groups: list[list[torch.Tensor]],
    saved: Any,
    optimizer: Optimizer | None,
    keys: Mapping[Any, Any] | None = None,
) -> State:
    """The argument for `optimizer.load_state_dict`. All ranks must call it, and fail together.

    `keys` gives the optimizer's key for each parameter, if that is not its position. The optimizer keeps what
    it has for parameters that are not this model's.
    """
    check_resting(names.handles, "optim_state_dict_to_load()")
    params = [param for group in groups for param in group]
    with together(names.groups, "prepared optimizer state for loading"):
        check_structure(saved)
        states = {name: state for key, state in saved["state"].items() if (name := names.canonical(key))}
        listed = {id(param): names.of(param) for param in params}
        saved_groups = saved.get("param_groups")
        options = None if saved_groups is None else _match_groups(names, groups, listed, saved_groups, states)
        counters = _counter_keys(states.values())
        given = {
            at: [_given(name, names, states.get(name, {}), counters) for name in each]
            for at, each in listed.items()
        }
        for param in params:
            if (handle := names.flat_handle(param)) and given[id(param)]:
                _check_alike(handle, given[id(param)])
    # State of no parameter in particular passes through. A parameter's is a dict.
    state = {k: v for k, v in saved["state"].items() if k not in states and not isinstance(v, Mapping)}
    key_of = {id(param): keys[param] if keys else at for at, param in enumerate(params)}
    # By name, as ranks may list their parameters in different orders, and some values must be gathered.
    for param in sorted(params, key=lambda param: listed[id(param)]):
        handle, mine = names.flat_handle(param), given[id(param)]
        if not mine:
            found = optimizer.state.get(param) if optimizer else None
        else:
            found = _flat_state(handle, mine) if handle else _own_state(param, mine[0])
        if found:
            state[key_of[id(param)]] = found
    state = {key: state.pop(key) for key in key_of.values() if key in state} | state
    param_groups = [
        {
            **(chosen or (optimizer.param_groups[at] if optimizer else {})),
            "params": [key_of[id(p)] for p in group],
        }
        for at, (group, chosen) in enumerate(zip(groups, options or [{}] * len(groups), strict=True))
    ]
    loadable = {"state": state, "param_groups": param_groups}
    if not raw_state.prepare(optimizer) and not names.owners:
        loadable = raw_state.marked(groups, loadable)  # the optimizer that loads it may have no hooks yet
    return {"state": loadable["state"]} if options is None else loadable


def rekey(saved: State, wanted: OptimStateKeyType, model: nn.Module, groups: list[list[Any]]) -> State:
    """Key a plain model's optimizer state by names or by positions."""
    used = [*saved["state"], *(key for group in saved["param_groups"] for key in group["params"])]
    kinds = {type(key) for key in used}
    if len(kinds) > 1:
        raise ValueError(f"The optimizer state mixes names and positions: {list(saved['state'])}.")
    by_name = wanted is OptimStateKeyType.PARAM_NAME
    if kinds <= {str if by_name else int}:
        return saved
    names = Names(model)
    mapping: dict[Any, Any] = {}
    for position, param in enumerate(param for group in groups for param in group):
        if names.flat_handle(param):
            raise ValueError("rekey_optim_state_dict needs the plain model and its optimizer, not flat ones.")
        for name in names.of(param):
            mapping |= {position: name} if by_name else {name: position}

    def translate(key: Any) -> Any:
        found = mapping.get(key if by_name else names.canonical(key))
        if found is None:
            raise ValueError(f"The optimizer state has the parameter {key!r}, but the optimizer has not.")
        return found

    param_groups = copy.deepcopy(saved["param_groups"])
    for group in param_groups:
        # `load_state_dict` pairs positions with parameters in the order that it finds them.
        group["params"] = sorted(map(translate, group["params"]))
    return {"state": {translate(key): s for key, s in saved["state"].items()}, "param_groups": param_groups}


def _counter_keys(states: Iterable[Mapping[Any, Any]]) -> set[Any]:
    """The keys that are one number for a parameter. For a 0-D one, only the others can tell."""
    counters: set[Any] = set(_COUNTERS)
    shaped: set[Any] = set()
    last = None
    for state in states:
        dims = {key: value.ndim for key, value in state.items() if isinstance(value, torch.Tensor)}
        if dims != last and any(dims.values()):
            for key, dim in dims.items():
                (shaped if dim else counters).add(key)
        last = dims
    return counters - shaped


def check_structure(saved: Any) -> None:
    if not isinstance(saved, Mapping) or "state" not in saved:
        raise ValueError(
            'Optimizer state must be a dict with "state". If only rank 0 has it, load it under '
            "FullOptimStateDictConfig(rank0_only=True)."
        )
    keys = [*saved["state"], *(key for group in saved.get("param_groups", ()) for key in group["params"])]
    if not all(isinstance(key, str) for key in keys):
        raise ValueError(
            "The optimizer state is keyed by positions, not by parameter names. Take it with "
            "optim_state_dict, or convert a plain model's with rekey_optim_state_dict."
        )
    if any(key.rpartition(".")[2].startswith(FLAT_PARAM) for key in keys):
        raise ShardedError(
            "torch's set_state_dict cannot name the optimizer state of flat parameters. Use that of "
            "fsdp_flat.checkpoint, or wrap with use_orig_params=True."
        )


def _match_groups(
    names: Names,
    groups: list[list[torch.Tensor]],
    names_of: dict[int, list[str]],
    saved_groups: list[State],
    states: dict[str, State],
) -> list[State]:
    """The saved options for each of the optimizer's groups."""
    wanted = [[name for param in group for name in names_of[id(param)]] for group in groups]
    home = {name: at for at, listed in enumerate(wanted) for name in listed}
    saved_home = {
        names.canonical(key): at for at, group in enumerate(saved_groups) for key in group["params"]
    }
    options = [
        {k: v for k, v in group.items() if k not in ("params", "param_names")} for group in saved_groups
    ]
    # A pipeline stage may be given groups that list all stages' parameters.
    alone, cure = spans_world(names.units), "Its parameter groups are another model's or another optimizer's."
    chosen: list[State] = []
    for at, listed in enumerate(wanted):
        for name in listed:
            if name in saved_home or names.is_frozen(name):
                continue
            if names.place(name) or not names.handles:
                raise ValueError(f"The optimizer state has no parameter `{name}`. {cure}")
            warnings.warn(f"The optimizer state has no `{name}`, which starts afresh.", stacklevel=2)
        sources = {saved_home[name]: name for name in listed if name in saved_home}
        if len({pack(options[source]) for source in sources}) > 1:
            apart = "` and `".join(sources.values())
            raise ValueError(f"The optimizer state has `{apart}` in groups with different options. {cure}")
        for key in (key for source in sources for key in saved_groups[source]["params"]):
            known = names.canonical(key)
            if alone if known is None else home.get(known, None if known in states else at) != at:
                raise ValueError(
                    f"The optimizer state has `{key}` in the group of `{listed[0]}`, but this optimizer has "
                    f"not. {cure}"
                )
        if not groups[at] and len(saved_groups) == len(groups):
            sources = {at: ""}
        chosen.append(copy.deepcopy(options[min(sources)]) if sources else {})
    return chosen


def _given(name: str, names: Names, state: State, counters: set[Any]) -> _Given:
    place, extents = names.place(name), {}
    own = Extent.of(*place[:2]) if place else None
    shape = own.shape if own else tuple(names.originals[name].shape)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or (shape and not value.ndim):
            continue
        like_param = value.shape == shape and (bool(shape) or key not in counters)
        if not (like_param or _is_summary(value, state, shape, place)):
            raise ValueError(
                f"The optimizer's `{key}` for `{name}` has shape {tuple(value.shape)}, but the parameter has "
                f"{shape}. The state is another model's."
            )
        if own and place and (like_param if place.owner is None else value.ndim):
            extents[key] = own if place.owner is None else place.extent(value.shape)
            extents[key].check(value, f"the optimizer's `{key}` for `{name}`")
    return _Given(name, place, state, extents)


def _check_alike(handle: FlatParamHandle, members: list[_Given]) -> None:
    """The originals of a flat parameter get one value for each key."""
    if len(members) < len(handle.originals):
        raise ValueError(f"The model holds only part of {handle.label}. Pass the wrapper.")
    shared: dict[Any, tuple[str, Any]] = {}
    for name, _, state, extents in members if len(members) > 1 else ():
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                said: Any = value.dtype if key in extents else (value.dtype, repr(value.tolist()))
            else:
                said = pack(value)
            other, expected = shared.setdefault(key, (name, said))
            if said != expected:
                raise ValueError(
                    f"The optimizer's `{key}` for `{name}` differs from that for `{other}`, but they share "
                    "one flat parameter. Wrap with use_orig_params=True."
                )


def _is_summary(value: torch.Tensor, state: State, shape: tuple[int, ...], place: Place | None) -> bool:
    """Whether a value of another shape than its parameter's can belong to it all the same."""
    shapes = {each.shape for each in state.values() if isinstance(each, torch.Tensor) and each.dim()}
    if not value.dim() or (value.numel() == 1 and shape in shapes):
        return True
    # Only an optimizer that sees whole tensors keeps factors, as Adafactor and Shampoo do.
    sees_whole = (
        place is None
        or place.owner is not None
        or (place.handle.use_orig_params and place.handle.transport.group.size == 1)
    )
    factored = len(shapes) > 1 or value.dim() < len(shape)  # a square matrix's factors have one shape
    return sees_whole and factored and (shape in shapes or set(value.shape) <= {1, *shape})


def _own_state(param: torch.Tensor, given: _Given) -> State:
    """An original's state. A rank that holds nothing of the parameter has none."""
    place, extents = given.place, given.extents
    result = {
        key: extents[key].take(value, keep=True).to(param.device) if key in extents else _copied(value)
        for key, value in given.state.items()
    }
    return {} if place and place.is_elsewhere else result


def _flat_state(handle: FlatParamHandle, members: list[_Given]) -> State:
    """A parameter with no state yet gets zeros, as its gradient does where it is unused."""
    result = {}
    for key, some in {key: given for given in members for key in given.state}.items():
        if key not in some.extents:
            result[key] = _copied(some.state[key])
        elif (shard := _shard_under(handle, [given.state.get(key) for given in members])) is not None:
            result[key] = shard
        else:
            pieces = [
                each.extents[key].take(each.state[key]) if key in each.extents else None for each in members
            ]
            result[key] = as_shard(handle, pieces, some.state[key].dtype)
    return result


def _shard_under(handle: FlatParamHandle, values: list[Any]) -> torch.Tensor | None:
    """The shard in which these values' pieces lie already, as they do when DCP loads them in place."""
    filled = handle.cut.own.filled
    if not filled or not all(isinstance(values[piece.param], PieceTensor) for piece in filled):
        return None
    if any(map(_torch.is_foreign, values)):  # which all ranks must gather
        return None
    base = values[filled[0].param].local._base
    if base is None or base.shape != (handle.cut.own.numel,):
        return None
    found = [(values[p.param].local.data_ptr() - base.data_ptr(), values[p.param].start) for p in filled]
    return base if found == [(p.offset * base.itemsize, p.start) for p in filled] else None


def _copied(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    return (value.detach() if value.requires_grad else value).clone()
