"""`save_checkpoint`: the ranks' part in the protocol of `commit`.

A save has a beginning and an end, which are meetings of the ranks on the training thread. Between them each
rank works alone, and that stretch is what `wait=False` moves to a thread.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..._base.checksum import checksum
from ..._base.collector import collector_paused
from ..._comm import Group, own_rank
from ..._comm.outcomes import together
from ..._runtime.operations import operation
from ..._runtime.updates import check_whole
from ...errors import RankError
from .. import _torch
from ..names import Names
from ..optimizer import State
from ..piece_tensor import PieceTensor
from ..ranks import spans_world
from ..state_dict import get_model_state_dict, optimizer_state
from ..values import Form, Kind
from . import pretrained
from .background import Task
from .contents import HEADER, VERSION, checked_names, group_of, random_state
from .storage import storage_at

if TYPE_CHECKING:
    from .commit import Folder, Save
    from .writing import Offer, Part

#: The save that each group has under way in the background.
_PENDING: dict[Group, "PendingSave"] = {}
#: The memory that a model's last such save was copied to.
_SPARE: "weakref.WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_PENDING.clear)


@operation("save_checkpoint()", alone=True)
@collector_paused()
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    keep: int = 1,
    wait: bool = True,
) -> "PendingSave | None":
    """Save a sharded checkpoint in place of the one in `folder`. All ranks of the model must call it.

    Until it is complete the earlier one stays whole, even if the job is killed.

    Args:
        folder: A folder or a URL that all ranks share. Files that this function did not write are left alone.
        model: A wrapper, or any module that holds wrappers.
        optimizer: The model's optimizer, if its state should be saved.
        extra: This rank's own, such as a step number and a scheduler's state dict: anything that
            `torch.load(weights_only=True)` reads.
        keep: How many checkpoints stay in the folder, this one included.
        wait: If False, copy the state to host memory, and write it while training goes on. An error is then
            raised by the next save or load, or by `wait()` of the result, or is the process's exit status.
    """
    from . import commit, writing  # slow to import

    names = checked_names(model, optimizer)
    group = group_of(names)
    finish_pending(group)
    with together([group], "called save_checkpoint()"):
        check_whole(names.handles, "save_checkpoint()")
        check_keep(keep)
        target = commit.Folder(storage_at(folder))
    _check_same_names(names)
    _check_copies_agree(names, group)
    state, to_check = _state(names, group, model, optimizer, extra)
    with together([group], "checked what it gave to save_checkpoint()"):
        for what, value in to_check.items():
            _check_readable(what, value)
        part = writing.Part(state)
    choices = os.path.basename(target.storage.path()), keep, bool(wait)
    if len(said := group.channel.agree("named the checkpoint's folder", value=choices).values) > 1:
        raise ValueError(
            f"All ranks must save to one folder, with one keep and wait, but gave {sorted(said)}."
        )
    save = _begin(target, part, group, spans_world(names.units))
    pending = PendingSave(target, save, group, keep)
    if wait:
        pending._end(functools.partial(pending._write, part))
        return None
    with together([group], "copied its state for save_checkpoint()"):
        _SPARE[model] = part.copy_tensors(_SPARE.pop(model, {}))
    pending._task = Task(functools.partial(pending._write_and_commit, part))
    _PENDING[group] = pending
    return pending


def _check_same_names(names: Names) -> None:
    """Ranks that ignore different modules may have different names for the pieces of one parameter."""
    by_group: dict[Group, list[str]] = {}
    for name in names.originals:
        if place := names.place(name):
            for group in place.handle.topology.groups:
                by_group.setdefault(group, []).append(name)
    differ = [
        len(group.channel.agree("named its parameters", value=zlib.crc32(" ".join(each).encode())).values) > 1
        for group, each in by_group.items()
    ]
    with together([group_of(names)], "compared the names of its parameters"):
        if any(differ):
            raise ValueError(
                "The ranks have different names for one sharded parameter, so the checkpoint could not be "
                "loaded. Give the modules that they ignore names that do not shift the others'."
            )


def _check_copies_agree(names: Names, group: Group) -> None:
    """Of a unit that lies on several subgroups under one name, as experts may, only one copy is written."""
    mine = tuple(
        ((tuple(names.of(handle.params[0])), handle.cut.rank), checksum([handle.shard.local]))
        for handle in names.handles
        if math.prod(each.size for each in handle.topology.groups) < group.size
    )
    found: dict[Any, int] = {}
    for theirs in group.channel.agree("compared its units on subgroups", value=mine).values:
        for shard, values in theirs:
            if found.setdefault(shard, values) != values:
                raise NotImplementedError(
                    f"Subgroups of the ranks hold different values of `{shard[0][0]}`, and a checkpoint has "
                    "one for each name. Save each subgroup's units to a folder of their own."
                )


class PendingSave:
    """What `save_checkpoint(..., wait=False)` returns."""

    def __init__(self, folder: "Folder", save: "Save", group: Group, keep: int) -> None:
        self._folder, self._save, self._group, self._keep = folder, save, group, keep
        self._rank = own_rank()  # the process group may be destroyed before the thread ends
        self._task: Task | None = None
        self._error: Exception | None = None

    @operation("wait() of a save")
    def wait(self) -> None:
        """Return once the checkpoint is whole, or raise why it is not. All ranks must call it."""
        if self._task is not None:
            self._task.join()
            self._error = RuntimeError("wait() was interrupted, so this save may not be whole. Save again.")
            if _PENDING.get(self._group) is self:
                del _PENDING[self._group]
            task, self._task = self._task, None
            try:
                self._end(task.result)
                self._error = None
            except Exception as error:
                self._error = error
        if self._error is not None:
            raise self._error

    def _write(self, part: "Part") -> None:
        with self._explained():
            written = part.write(self._folder.storage, self._save.data_file(self._group.rank))
            self._folder.mark_written(self._save, self._group.rank, written)

    def _write_and_commit(self, part: "Part") -> None:
        """The last rank to finish commits, so no thread waits for another rank, which may have died."""
        self._write(part)
        with self._explained():
            self._folder.commit(self._save, self._group.size, self._keep)

    def _end(self, written: Callable[[], None]) -> None:
        """Meet the other ranks once `written()` has returned, and commit unless one of them has."""
        folder, save, is_first = self._folder, self._save, self._group.rank == 0
        with _abandoned_on_failure(folder, save, self._group):
            with together([self._group], "wrote its file for save_checkpoint()"):
                written()
            with together([self._group], "finished save_checkpoint()"), self._explained():
                if is_first and not (
                    folder.is_committed(save) or folder.commit(save, self._group.size, self._keep)
                ):
                    raise OSError("some rank's file is not there, though all ranks must share the folder")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(OSError):
                self._folder.check_not_overtaken(self._save)
            raise RuntimeError(
                f"Cannot write {self._folder.storage.path(self._save.name)} on rank {self._rank}: {error!r}. "
                "Any earlier checkpoint is whole."
            ) from error


def finish_pending(group: Group) -> None:
    """Wait for the group's save in the background, if it has one. All of its ranks must call it."""
    if pending := _PENDING.get(group):
        try:
            pending.wait()
        except RankError:
            raise
        except Exception as error:
            raise RuntimeError(
                f"The last save with wait=False has failed, so this call has done nothing. {error}"
            ) from error


def check_keep(keep: int) -> None:
    if type(keep) is not int or keep < 1:
        raise ValueError(f"keep must be a whole number from 1, not {keep!r}.")


def _begin(folder: "Folder", part: "Part", group: Group, whole_job: bool) -> "Save":
    """Make the subfolder, and leave in `part` only what this rank is to write."""
    from .commit import Save

    if group.size > 1:
        part.restrict(_share_of(part.offer(), group))
    name = ""
    with together([group], "began save_checkpoint()"):
        if group.rank == 0:
            try:
                name = folder.begin(own_rank(), whole_job).name
            except FileExistsError:
                raise
            except Exception as error:
                raise RuntimeError(f"Cannot write {folder.storage.path()}: {error!r}.") from error
    save = Save.named(group.channel.agree("named the checkpoint's subfolder", value=name).value_of(0))
    with _abandoned_on_failure(folder, save, group), together([group], "found the checkpoint's subfolder"):
        folder.check_begun(save)
    return save


def _share_of(offer: "Offer", group: Group) -> set[str]:
    """The keys that this rank writes. The side channel would send each long offer to every other rank."""
    from .writing import share_out

    def row(data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8).to(group.device)

    action, pickled = "shared out the writing of a checkpoint", pickle.dumps(offer)
    length = max(group.channel.agree(action, value=len(pickled)).values)
    mine = row(pickled)
    rows = [] if group.rank else [row(b"") for _ in range(group.size)]
    group.run(action, dist.gather, mine, gather_list=rows, group_dst=0)
    offers = [pickle.loads(bytes(each.tolist())) for each in rows]
    # The answer has a byte for each key of the offer.
    rows = [
        row(bytes(key in share for key in keys))
        for keys, share in zip(offers, share_out(offers), strict=True)
    ]
    group.run(action, dist.scatter, mine, scatter_list=rows, group_src=0)
    return set(itertools.compress(offer, mine.tolist()))


@contextlib.contextmanager
def _abandoned_on_failure(folder: "Folder", save: "Save", group: Group) -> Iterator[None]:
    try:
        yield
    except RankError:  # other ranks may still be at work, so the next save will remove it
        raise
    except Exception:
        if group.rank == 0:
            folder.abandon(save)
        raise


def _state(
    names: Names, group: Group, model: nn.Module, optimizer: Optimizer | None, extra: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's values, which share the model's memory, and those among them that the program made."""
    weights = get_model_state_dict(model)
    optimizer_part = None if optimizer is None else optimizer_state(names, optimizer, Form(Kind.PIECES))
    # All else in the state dict, such as BatchNorm's statistics, may differ between ranks.
    unsharded = {key: value for key, value in weights.items() if _is_own(names, key, value)}
    states = optimizer_part["state"] if optimizer_part else {}
    ignored = {name: states[name] for name in unsharded if name in states}  # their gradients are not averaged
    own = {"model": unsharded, "optimizer": ignored, "random": random_state(names), "extra": extra}
    header: dict[str, Any] = {
        "ranks": group.size,
        "own_keys": list(unsharded),
        "module_versions": dict(getattr(weights, "_metadata", {})),
        "optimizer": optimizer_part and _without_tensors(optimizer_part),
        "optimizer_options": list(getattr(optimizer, "defaults", ())),
        "pretrained": None if group.rank else pretrained.describe(model, names),
    }
    for name in ignored if group.rank else ():
        del states[name]
    state: dict[str, Any] = {
        "model": {k: v for k, v in weights.items() if group.rank == 0 or k not in unsharded},
        "optimizer": optimizer_part or {},
        # In tuples, which DCP does not take apart.
        "ranks": {group.rank: (own,)},
        **({HEADER: (VERSION, header)} if group.rank == 0 else {}),
    }
    outline = header["optimizer"] or {"state": {}, "param_groups": []}
    return state, {
        "extra": extra,
        "The model's extra state": [value for value in unsharded.values() if not torch.is_tensor(value)],
        "The optimizer's state": [
            [{**options, "params": None} for options in outline["param_groups"]],
            [each for each in outline["state"].values() if not _is_only_tensors(each)],
        ],
    }


def _is_only_tensors(outline: Any) -> bool:
    return isinstance(outline, dict) and all(value is None for value in outline.values())


def _is_own(names: Names, key: str, value: Any) -> bool:
    return not (isinstance(value, PieceTensor) or _torch.is_foreign(value) or names.place(key))


def _without_tensors(state: State) -> State:
    outline = {
        name: {key: None if isinstance(value, torch.Tensor) else value for key, value in each.items()}
        if isinstance(each, Mapping)
        else each
        for name, each in state["state"].items()
    }
    return {"state": outline, "param_groups": state["param_groups"]}


def _check_readable(what: str, value: Any) -> None:
    """Better now than when the run is to be resumed."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{what} holds something that torch.load(weights_only=True) cannot read back. Use tensors, "
            f"numbers, strings, lists and dicts, or torch.serialization.add_safe_globals. ({error})"
        ) from None
