"""From optimizer state under the plain model's names to what this rank's optimizer loads."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..api import OptimStateKeyType
from ..flat_param import FlatParamHandle
from ..outcomes import together
from .blocks import in_block
from .names import Names, Place
from .optimizer import State, check_resting
from .piece_tensor import PieceTensor
from .ranks import groups_of, pack, spans_world
from .values import check_range, take_piece, take_range

# The state of torch's optimizers that is one number for a parameter, whatever its shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def to_load(
    names: Names, groups: list[list[torch.Tensor]], saved: Any, keys: Mapping[Any, Any] | None = None
) -> State:
    """The argument for `optimizer.load_state_dict`. All ranks must call it, and fail together.

    `keys` gives the optimizer's key for each parameter, if that is not its position.
    """
    check_resting(names.handles, "optim_state_dict_to_load()")
    with together(groups_of(names.units), "prepared optimizer state for loading"):
        check_structure(saved)
        states = {name: state for key, state in saved["state"].items() if (name := names.canonical(key))}
        for name, found in states.items():
            if place := names.place(name):
                states[name] = {key: in_block(*place[:2], value) for key, value in found.items()}
        options = _match_groups(names, groups, saved["param_groups"], states)
        counters = counter_keys(states.values())
        for param in (param for group in groups for param in group):
            _check_states(names, param, states, counters)
    listed = {name for group in saved["param_groups"] for name in group["params"]}
    # State of no parameter in particular passes through. A parameter's is a dict.
    state: State = {k: v for k, v in saved["state"].items() if k not in listed and not isinstance(v, Mapping)}
    position, param_groups = 0, []
    for params, chosen in zip(groups, options, strict=True):
        numbered = [keys[p] if keys else number for number, p in enumerate(params, position)]
        position += len(params)
        param_groups.append({**chosen, "params": numbered})
        for key, param in zip(numbered, params, strict=True):
            if found := _state_for(names, param, states, counters):
                state[key] = found
    return {"state": state, "param_groups": param_groups}


def keep_foreign(names: Names, optimizer: torch.optim.Optimizer, loadable: State) -> State:
    """Let the optimizer keep what it has for parameters that are not this model's."""
    for group, loaded in zip(optimizer.param_groups, loadable["param_groups"], strict=True):
        if loaded.keys() == {"params"}:
            loaded.update({key: value for key, value in group.items() if key != "params"})
        for key, param in zip(loaded["params"], group["params"], strict=True):
            if param in optimizer.state and not names.of(param):
                loadable["state"][key] = optimizer.state[param]
    return loadable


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
    for state in states:
        dims = {key: value.dim() for key, value in state.items() if isinstance(value, torch.Tensor)}
        if any(dims.values()):
            for key, dim in dims.items():
                (shaped if dim else counters).add(key)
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
    names: Names, groups: list[list[torch.Tensor]], saved_groups: list[State], states: dict[str, State]
) -> list[State]:
    """The saved options for each of the optimizer's groups."""
    wanted = [[name for param in group for name in names.of(param)] for group in groups]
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


def _check_states(names: Names, param: torch.Tensor, states: dict[str, State], counters: set[Any]) -> None:
    shared: dict[Any, tuple[str, Any]] = {}
    for name in names.of(param):
        place = names.place(name)
        shape = place.handle.layout.shapes[place.number] if place else tuple(param.shape)
        for key, value in states.get(name, {}).items():
            about = f"The optimizer's `{key}` for `{name}`"
            cut = is_cut(shape, key, value, counters)
            if needed := _needed(place, key, value, counters):
                try:
                    check_range(value, *needed[:2])
                except ValueError as error:
                    raise ValueError(f"{about} cannot be loaded: {error}.") from None
            if (
                not cut
                and isinstance(value, torch.Tensor)
                and not _is_summary(value, states[name], shape, place)
            ):
                raise ValueError(
                    f"{about} has shape {tuple(value.shape)}, but the parameter has {shape}. The state is "
                    "another model's."
                )
            if names.flat_handle(param):
                said = value.dtype if cut else pack(value)
                other, expected = shared.setdefault(key, (name, said))
                if said != expected:
                    raise ValueError(
                        f"{about} differs from that for `{other}`, but they share one flat parameter. Wrap "
                        "with use_orig_params=True."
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


def _state_for(names: Names, param: torch.Tensor, states: dict[str, State], counters: set[Any]) -> State:
    listed = names.of(param)
    if handle := names.flat_handle(param):
        return _flat_state(handle, [states.get(name, {}) for name in listed], counters)
    if not listed:
        return {}
    place, result = names.place(listed[0]), {}
    for key, value in states.get(listed[0], {}).items():
        if needed := _needed(place, key, value, counters):
            # A whole tensor's piece is copied, or it would keep the whole alive and change it.
            result[key] = take_range(value, *needed).to(param.device, copy=not isinstance(value, PieceTensor))
        else:
            result[key] = _copied(value)
    return result if place is None or place.owner in (None, place.handle.cut.rank) else {}


def _needed(
    place: Place | None, key: Any, value: Any, counters: set[Any]
) -> tuple[int, int, tuple[int, ...]] | None:
    """The flat range that this rank keeps of a value, and its shape. None if every rank keeps it all."""
    if place is None or not isinstance(value, torch.Tensor):
        return None
    if place.owner is not None:
        kept = (
            (0, value.numel(), tuple(value.shape)) if place.owner == place.handle.cut.rank else (0, 0, (0,))
        )
        return kept if value.dim() else None
    piece = place.handle.cut.own.pieces[place.number]
    cut = is_cut(place.handle.layout.shapes[place.number], key, value, counters)
    return (piece.start, piece.stop, piece.shape) if cut else None


def _flat_state(handle: FlatParamHandle, states: list[State], counters: set[Any]) -> State:
    """A parameter with no state yet gets zeros, as its gradient does where it is unused."""
    result, own, shapes = {}, handle.cut.own, handle.layout.shapes
    for key in dict.fromkeys(key for state in states for key in state):
        given = {number: state[key] for number, state in enumerate(states) if key in state}
        number, first = next(iter(given.items()))
        if not is_cut(shapes[number], key, first, counters):
            result[key] = _copied(first)
            continue
        pieces = {number: take_piece(handle, number, value) for number, value in given.items()}
        flat = _shard_under(handle, given)
        if flat is None:
            flat = torch.zeros(own.numel, dtype=first.dtype, device=handle.params[0].device)
        views = own.views(flat)
        for number, piece in pieces.items():
            if piece.data_ptr() != views[number].data_ptr():
                views[number].copy_(piece)
        result[key] = flat
    return result


def _shard_under(handle: FlatParamHandle, values: dict[int, torch.Tensor]) -> torch.Tensor | None:
    """The shard in which these values' pieces lie already, as they do when DCP loads them in place."""
    pieces = {n: v.local for n, v in values.items() if isinstance(v, PieceTensor) and v.local.numel()}
    base = next((piece._base for piece in pieces.values()), None)
    if base is None or base.shape != (handle.cut.own.numel,) or len(values) < len(handle.originals):
        return None
    views = handle.cut.own.views(base)
    return base if all(views[n].data_ptr() == piece.data_ptr() for n, piece in pieces.items()) else None


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
