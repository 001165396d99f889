"""`load_checkpoint`."""

import collections
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..._base.collector import collector_paused
from ..._comm import Group
from ..._comm.outcomes import together
from ..._runtime.operations import operation
from ..._storage.flat_param import FlatParamHandle
from ..names import Names
from ..ranks import from_first
from ..state_dict import set_model_state_dict, set_state_dict
from ..values import as_owned_value, as_value, whole_shape
from .contents import checked_names, group_of, set_random_state
from .saving import finish_pending
from .storage import Storage, storage_at

if TYPE_CHECKING:
    from .reading import Reader


@operation("load_checkpoint()", alone=True)
def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, earlier: int = 0
) -> Any:
    """Resume from `save_checkpoint`, at any world size and wrapping. All ranks of the model must call it.

    It runs no code from the files. If they do not fit or are damaged, all ranks raise and nothing changes.

    Args:
        earlier: Which of the checkpoints that `keep` has left: 0 is the latest, 1 the one before it.

    Returns:
        This rank's `extra`. A rank beyond the number that saved gets the `extra` and buffers of its
        rank modulo that number, and keeps its random-number state.

    Raises:
        FileNotFoundError: If no rank sees a trace of a checkpoint in `folder`, and for no other reason.
    """
    names = checked_names(model, optimizer)
    group = group_of(names)
    finish_pending(group)
    reader = _open(folder, earlier, group)
    with together([group], "read the files for load_checkpoint()"), reader, collector_paused():
        header, saved = reader.header(), reader.metadata.state_dict_metadata
        _check_optimizer(reader.storage, header, optimizer)
        own_key, own_keys = f"ranks.{group.rank % header['ranks']}", set(header["own_keys"])
        paths = {
            key: path
            for key, path in reader.metadata.planner_data.items()
            if hasattr(saved[key], "size") and _is_read(path, own_keys, optimizer)
        }
        staging = _Staging(names)
        targets = {key: staging.target(path, saved[key]) for key, path in paths.items()}
        values = reader.read({**targets, own_key: None})
        (own,) = values[own_key]
    weights: Any = collections.OrderedDict(own["model"])
    weights._metadata = header["module_versions"]
    for key, path in paths.items():
        (weights if path[0] == "model" else header["optimizer"]["state"][path[2]])[path[-1]] = values[key]
    if optimizer is None:
        set_model_state_dict(model, weights)
    else:
        header["optimizer"]["state"].update(own["optimizer"])
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=header["optimizer"])
    if group.rank < header["ranks"]:
        set_random_state(names, own["random"])
    return own["extra"]


def _open(location: str | os.PathLike[str], earlier: int, group: Group) -> "Reader":
    """The first rank chooses a save, and all ranks read that one, whatever another job does meanwhile."""
    from .commit import Folder  # slow to import
    from .reading import Reader

    choice = None
    with together([group], "looked for a checkpoint"):
        folder = Folder(storage_at(location))
        if group.rank == 0:
            choice = folder.choose(earlier)
    save, wanted = from_first([group], "chose a checkpoint", (choice, earlier))
    with together([group], "read the checkpoint's index"):
        if earlier != wanted:
            raise ValueError(
                f"All ranks must load one checkpoint, but they gave earlier={wanted} and {earlier}."
            )
        if save is None:
            folder.check_untouched()
        else:
            index = folder.index_of(save)
    if save is None:
        folder.raise_not_found()
    return Reader(folder.storage, index)


class _Staging:
    """Memory to read into, apart from the model's, so that a damaged file changes nothing."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._shards: dict[tuple[FlatParamHandle, Any, torch.dtype], list[torch.Tensor]] = {}
        self._tied: dict[Any, torch.Tensor] = {}

    def target(self, path: tuple[str, ...], saved: Any) -> torch.Tensor:
        name, key = (path[1], None) if path[0] == "model" else path[2:]
        place, dtype = self._names.place(self._names.canonical(name) or ""), saved.properties.dtype
        if place is not None and saved.size:
            handle, number, owner = place
            if key is not None and owner is not None:
                return as_owned_value(handle, owner, saved.size, dtype, None)
            if saved.size == whole_shape(handle, number):
                piece, device = handle.cut.own.pieces[number], handle.params[0].device
                if key is None or handle.use_orig_params:
                    slot = handle, number, key, dtype
                    if slot not in self._tied:
                        self._tied[slot] = torch.empty(piece.shape, dtype=dtype, device=device)
                    return as_value(handle, number, self._tied[slot])
                # A flat parameter's state, which the optimizer can then take as it is.
                if (handle, key, dtype) not in self._shards:
                    shard = torch.zeros(handle.cut.own.numel, dtype=dtype, device=device)
                    self._shards[handle, key, dtype] = handle.cut.own.views(shard)
                return as_value(handle, number, self._shards[handle, key, dtype][number])
        return torch.empty(saved.size, dtype=dtype, device="cpu")


def _check_optimizer(storage: Storage, header: dict[str, Any], optimizer: Optimizer | None) -> None:
    folder = storage.path()
    if optimizer is not None and header["optimizer"] is None:
        raise ValueError(f"The checkpoint in {folder} has no optimizer state. Load it without an optimizer.")
    saved, wanted = set(header.get("optimizer_options", ())), set(getattr(optimizer, "defaults", ()))
    if saved - wanted and wanted - saved:  # another release of one class only adds options
        raise ValueError(
            f"The checkpoint in {folder} is of another kind of optimizer, which has {sorted(saved - wanted)} "
            f"and not {sorted(wanted - saved)}. Build that kind, or load without an optimizer."
        )


def _is_read(path: tuple[Any, ...], own_keys: set[str], optimizer: Optimizer | None) -> bool:
    """Whether a tensor is loaded from its own key, and not from the header or a rank's entry."""
    match path:
        case ("model", name, *_):
            return name not in own_keys
        case ("optimizer", "state", name, _):
            return optimizer is not None and name not in own_keys
    return False
