"""Makes an optimizer's own `state_dict` and `load_state_dict` right for shards, through its hooks.

DCP takes a plain tensor to be the same on all ranks and keeps one, so `state_dict` marks the pieces as
`PieceTensor`s. torch has no hook for a new optimizer. One gets its hooks at its first step, or when it is
first passed to this package, and until then keeps whatever it has loaded as it came.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._params.place import OPTIMIZERS
from .._params.stand_in import ShardedValue
from .._storage.flat_param import handle_of
from .piece_tensor import PieceTensor
from .values import Extent, is_cut

State = dict[Any, Any]
#: The optimizers that have the hooks, and the `state` that was last found to hold plain pieces.
_HOOKED: "weakref.WeakKeyDictionary[Optimizer, State]" = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    prepare(optimizer)


def prepare(optimizer: Any) -> bool:
    """Give an optimizer the hooks, and plain pieces as its state. False for one that cannot take hooks."""
    if "_optimizer_state_dict_post_hooks" not in getattr(optimizer, "__dict__", ()):
        return False  # a library's wrapper around one
    if optimizer not in _HOOKED:
        optimizer.register_state_dict_post_hook(_mark_pieces)
        optimizer.register_load_state_dict_pre_hook(_take_pieces)
        optimizer.register_load_state_dict_post_hook(_note_state)
        _HOOKED[optimizer] = {}
        OPTIMIZERS.add(optimizer)
    # Every load replaces `state`, even that of bitsandbytes, which runs no hooks.
    if _HOOKED[optimizer] is not optimizer.state:
        params = [param for param in optimizer.state if isinstance(param, torch.Tensor)]
        for param, name, extent in [] if _keeps_wholes(optimizer) else _extents(params, params):
            if state := _own_part(name, extent, optimizer.state[param]):
                optimizer.state[param].update(state)
            else:
                del optimizer.state[param]
        _note_state(optimizer)
    return True


def is_piece(held: tuple[int, ...], value: Any) -> bool:
    """Whether a value of state has an element for each of its parameter's piece. A 0-D one may not."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == held


def marked(params: list[list[torch.Tensor]], raw: State) -> State:
    """An optimizer's state dict with `PieceTensor`s for pieces. `params` are those of each group."""
    state = dict(raw["state"])
    for key, _, extent in _saved_extents(params, raw):
        if extent.is_empty:
            del state[key]  # or DCP might keep this rank's `step`, which does not count
        else:
            state[key] = {k: extent.wrap(v) if _is_unmarked(extent, v) else v for k, v in state[key].items()}
    return {**raw, "state": state}


def _is_unmarked(extent: Extent, value: Any) -> bool:
    return is_piece(extent.held, value) and not isinstance(value, PieceTensor)


def _note_state(optimizer: Optimizer) -> None:
    _HOOKED[optimizer] = optimizer.state


def _keeps_wholes(optimizer: Optimizer) -> bool:
    """Those of `fsdp_flat.optim`. Only a parameter's owner has its keys, so DCP keeps them all."""
    return hasattr(optimizer, "owner_of")


def _mark_pieces(optimizer: Optimizer, raw: State) -> State:
    return raw if _keeps_wholes(optimizer) else marked([g["params"] for g in optimizer.param_groups], raw)


def _take_pieces(optimizer: Optimizer, raw: State) -> State:
    found = list(_saved_extents([group["params"] for group in optimizer.param_groups], raw))
    if not found or _keeps_wholes(optimizer):
        return raw
    state = dict(raw["state"])
    for key, name, extent in found:
        state[key] = _own_part(name, extent, state[key])
        if not state[key]:
            del state[key]
    groups = [{**group, "params": _Keys(group["params"])} for group in raw["param_groups"]]
    return {**raw, "state": state, "param_groups": groups}


def _own_part(name: str, extent: Extent, state: State) -> State:
    """A parameter's state, with whole and marked values cut to this rank's piece. An empty one has none."""
    # State that was made outside a step, as Adagrad's is, consists of stand-ins.
    own = {key: each.to_local() if isinstance(each, ShardedValue) else each for key, each in state.items()}
    for key, value in own.items():
        is_plain_piece = type(value) is torch.Tensor and value.shape == extent.held
        if isinstance(value, PieceTensor) or (is_piece(extent.shape, value) and not is_plain_piece):
            extent.check(value, f"the optimizer's `{key}` for `{name}`")
            own[key] = extent.take(value, keep=True)
    return {} if extent.is_empty else own


def _saved_extents(params: list[list[torch.Tensor]], raw: State) -> Iterator[tuple[Any, str, Extent]]:
    for saved, group in zip(raw.get("param_groups", ()), params, strict=False):
        yield from (each for each in _extents(saved["params"], group) if each[0] in raw["state"])


def _extents(keys: list[Any], params: list[torch.Tensor]) -> Iterator[tuple[Any, str, Extent]]:
    """The key, name and extent of each parameter that is cut among ranks."""
    indices: dict[int, int] = {}
    for key, param in zip(keys, params, strict=False):
        if (handle := handle_of(param)) and is_cut(handle):
            if id(param) not in indices:
                indices.update({id(each): at for at, each in enumerate(handle.params)})
            if (
                index := indices.get(id(param))
            ) is not None:  # else it lies in a flat one, and a step refuses
                yield key, handle.names[index], Extent.of(handle, index if handle.use_orig_params else None)


class _Keys(list[Any]):
    """torch searches this list for each tensor that it loads, which would take quadratic time."""

    @functools.cached_property
    def _members(self) -> set[Any]:
        return set(self)

    def __contains__(self, key: object) -> bool:
        return key in self._members
