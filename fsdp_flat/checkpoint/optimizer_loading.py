"""From optimizer state under the plain model's names to what this rank's optimizer loads."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._base.collector import collector_paused
from .._comm.outcomes import together
from .._storage.flat_param import FlatParamHandle
from .._storage.tensor_parallel import blocks_of
from ..api import OptimStateKeyType
from . import _torch
from .blocks import in_block
from .names import Names, Place
from .optimizer import State, check_resting
from .piece_tensor import PieceTensor
from .ranks import groups_of, pack, spans_world
from .values import as_shard, check_range, take_range

# The state of torch's optimizers that is one number for a parameter, whatever its shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")
#: Flat elements of a value, from and to, and the shape that they are to have.
_Range = tuple[int, int, tuple[int, ...]]


class _Given(NamedTuple):
    """The saved state of one original, found to fit."""

    name: str
    place: Place | None
    state: State
    #: What this rank keeps of the values that are cut. It keeps the others whole.
    ranges: dict[Any, _Range]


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
    with together(groups_of(names.units), "prepared optimizer state for loading"):
        check_structure(saved)
        states = {name: state for key, state in saved["state"].items() if (name := names.canonical(key))}
        for name, found in states.items() if any(map(blocks_of, names.handles)) else ():
            if place := names.place(name):
                states[name] = {key: in_block(*place[:2], value) for key, value in found.items()}
        listed = {id(param): names.of(param) for group in groups for param in group}
        options = _match_groups(names, groups, listed, saved["param_groups"], states)
        counters = counter_keys(states.values())
        given = {
            at: [_given(name, names, states.get(name, {}), counters) for name in each]
            for at, each in listed.items()
        }
        for members in given.values():
            if len(members) > 1:
                _check_alike(members)
    saved_names = {name for group in saved["param_groups"] for name in group["params"]}
    # State of no parameter in particular passes through. A parameter's is a dict.
    state: State = {
        k: v for k, v in saved["state"].items() if k not in saved_names and not isinstance(v, Mapping)
    }
    position, param_groups = 0, []
    for at, (params, chosen) in enumerate(zip(groups, options, strict=True)):
        numbered = [keys[p] if keys else number for number, p in enumerate(params, position)]
        position += len(params)
        param_groups.append(
            {**(chosen or (optimizer.param_groups[at] if optimizer else {})), "params": numbered}
        )
        for key, param in zip(numbered, params, strict=True):
            handle, mine = names.flat_handle(param), given[id(param)]
            if not mine:
                found = optimizer.state.get(param) if optimizer else None
            else:
                found = _flat_state(handle, mine) if handle else _own_state(param, mine[0])
            if found:
                state[key] = found
    return {"state": state, "param_groups": param_groups}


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


def counter_keys(states: Iterable[Mapping[Any, Any]]) -> set[Any]:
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


def is_cut(shape: tuple[int, ...], key: Any, value: Any, counters: set[Any]) -> bool:
    """Whether a value is to be cut like its parameter, which has this whole shape."""
    return isinstance(value, torch.Tensor) and value.shape == shape and (bool(shape) or key not in counters)


def check_structure(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            'Optimizer state must be a dict with "state" and "param_groups". If only rank 0 has it, load it '
            "under FullOptimStateDictConfig(rank0_only=True)."
        )
    keys = [*saved["state"], *(key for group in saved["param_groups"] for key in group["params"])]
    if not all(isinstance(key, str) for key in keys):
        raise ValueError(
            "The optimizer state is keyed by positions, not by parameter names. Take it with "
            "optim_state_dict, or convert a plain model's with rekey_optim_state_dict."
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
            if name not in saved_home and not names.is_frozen(name):
                raise ValueError(f"The optimizer state has no parameter `{name}`. {cure}")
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
    place, ranges = names.place(name), {}
    shape = place.handle.layout.shapes[place.number] if place else tuple(names.originals[name].shape)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or (shape and not value.ndim):
            continue
        cut = is_cut(shape, key, value, counters)
        if not (cut or _is_summary(value, state, shape, place)):
            raise ValueError(
                f"The optimizer's `{key}` for `{name}` has shape {tuple(value.shape)}, but the parameter has "
                f"{shape}. The state is another model's."
            )
        if place and (needed := _needed(place, value, cut)):
            ranges[key] = needed
            try:
                check_range(value, needed[0], needed[1])
            except ValueError as error:
                raise ValueError(f"The optimizer's `{key}` for `{name}` cannot be loaded: {error}.") from None
    return _Given(name, place, state, ranges)


def _needed(place: Place, value: torch.Tensor, cut: bool) -> _Range | None:
    if place.owner is None:
        piece = place.handle.cut.own.pieces[place.number]
        return (piece.start, piece.stop, piece.shape) if cut else None
    if not value.ndim:
        return None
    return (0, value.numel(), tuple(value.shape)) if place.owner == place.handle.cut.rank else (0, 0, (0,))


def _check_alike(members: list[_Given]) -> None:
    """The originals of a flat parameter get one value for each key."""
    shared: dict[Any, tuple[str, Any]] = {}
    for name, _, state, ranges in members:
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                said: Any = value.dtype if key in ranges else (value.dtype, repr(value.tolist()))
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
    result, place, device = {}, given.place, param.device
    for key, value in given.state.items():
        if needed := given.ranges.get(key):
            # A whole tensor's piece is copied, or it would keep the whole alive and change it.
            piece = take_range(value, *needed)
            result[key] = piece.to(device, copy=needed[0] < needed[1] and not isinstance(value, PieceTensor))
        else:
            result[key] = _copied(value)
    return result if place is None or place.owner in (None, place.handle.cut.rank) else {}


def _flat_state(handle: FlatParamHandle, members: list[_Given]) -> State:
    """A parameter with no state yet gets zeros, as its gradient does where it is unused."""
    result = {}
    for key, some in {key: given for given in members for key in given.state}.items():
        if key not in some.ranges:
            result[key] = _copied(some.state[key])
            continue
        values = [given.state.get(key) for given in members]
        flat = _shard_under(handle, values)
        if flat is None:
            pieces = [
                take_range(value, piece.start, piece.stop, (piece.numel,))
                if value is not None and (piece.numel or _torch.is_foreign(value))
                else None
                for value, piece in zip(values, handle.cut.own.pieces, strict=True)
            ]
            flat = as_shard(handle, pieces, some.state[key].dtype)
        result[key] = flat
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
