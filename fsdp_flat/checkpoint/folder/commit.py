"""Which save in a folder is the checkpoint, how a new one becomes it, and when one may be removed.

    folder/.metadata                               a copy of the checkpoint's index, where DCP looks
    folder/shards-<rank>-<number>-<random>/        one save
        __<rank>_0.distcp                          a data file for each rank
        index                                      there once the save is whole
        unfinished, <rank>.written                 there only until then

The protocol needs no lock and no rename, only that a small file appears all at once.

1. The first rank makes a subfolder with a higher number than any there, and in it `unfinished`.
2. Each rank that sees `unfinished` writes its data file, and then the index of that file, `<rank>.written`.
3. A rank that sees all of these merges them into `index`. It gives up if a higher save is whole by then.
4. It copies the index to `.metadata`. If a higher save is whole by then, it copies that one's over it.
5. It removes lower saves, but for those to keep, each one's `index` first.

So a save is removed only when a higher one is whole, and the highest whole save never is. Steps 3 to 5 may
be repeated, or run on several ranks at once. A load takes the save that `.metadata` names. But a stop within
step 4, or a copy of the folder with `*`, leaves an old `.metadata`. So a higher save that has ended step 5
comes first, and so does any higher whole one if the named save has been removed.

Importing this module imports `torch.distributed.checkpoint`, which is slow.
"""

import contextlib
import re
import uuid
from typing import NamedTuple, NoReturn

from torch.distributed.checkpoint.metadata import Metadata

from .index import Index, encode, merge
from .storage import TEMPORARY, Storage

_LATEST, _INDEX, _UNFINISHED = ".metadata", "index", "unfinished"
_SAVE = re.compile(r"shards-(\d+)-(?:(\d+)-)?[0-9a-f]{32}")
_DATA = re.compile(r"__\d+_\d+\.distcp")
_WORKING = re.compile(rf"\d+\.written|{TEMPORARY.pattern}|\.metadata\.tmp")


class Save(NamedTuple):
    """A subfolder. Saves compare by age. Those of versions up to 0.3.0 have the number 0."""

    number: int
    name: str
    first_rank: int

    @classmethod
    def named(cls, name: str) -> "Save":
        match = _SAVE.fullmatch(name)
        assert match is not None, name
        return cls(int(match[2] or 0), name, int(match[1]))

    def data_file(self, rank: int) -> str:
        return f"{self.name}/__{rank}_0.distcp"


class Folder:
    """Its methods keep nothing between calls, and need no other rank."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    # Finding a checkpoint

    def checkpoints(self) -> list[Save]:
        """The latest, and then the earlier ones that were kept. Empty if there is no trace of one."""
        saves = self._saves()
        latest = self._latest_index()  # read second, so that it is no older than the list
        # One that has lost its index still counts. To pass it over would load another in its place.
        finished = [
            save
            for save, files in saves.items()
            if _INDEX in files or (_UNFINISHED not in files and any(map(_DATA.fullmatch, files)))
        ]
        if latest is not None:
            named = Save.named(latest.save)
            whole = [save for save, files in saves.items() if _INDEX in files]
            rivals = [save for save in whole if named not in whole or _UNFINISHED not in saves[save]]
            first = max([named, *rivals]) if named.number else named
            return [first, *(save for save in finished if save < first)]
        return finished

    def choose(self, earlier: int) -> Save | None:
        """One of `checkpoints`, by its position."""
        if type(earlier) is not int or earlier < 0:
            raise ValueError(f"earlier must be a whole number from 0, not {earlier!r}.")
        checkpoints = self.checkpoints()
        if 0 < len(checkpoints) <= earlier:
            raise ValueError(
                f"{self.storage.path()} has {len(checkpoints) - 1} checkpoint(s) before its latest, so it "
                f"has none that is {earlier} earlier. save_checkpoint keeps as many as its `keep` says."
            )
        return checkpoints[earlier] if checkpoints else None

    def index_of(self, save: Save) -> Index:
        """Raises `RuntimeError` if it is missing, and `ValueError` if it is damaged."""
        index = self._read(f"{save.name}/{_INDEX}") or self._latest_index()
        if index is None or index.save != save.name:
            raise RuntimeError(
                f"{self.storage.path(save.name)} has no `{_INDEX}`, and no `{_LATEST}` beside it names it. "
                f"If the folder was moved or copied, bring `{_LATEST}` along, which `*` leaves out. If "
                "another job has just replaced this save, try again. All ranks must share the folder."
            )
        return index

    def unfinished(self) -> list[Save]:
        return [save for save, files in self._saves().items() if _UNFINISHED in files and _INDEX not in files]

    def is_replaced(self, save: Save) -> bool:
        """Whether step 5 of a higher save has removed it, or has begun to."""
        if _INDEX in self.storage.list(save.name):
            return False
        higher = [files for each, files in self._saves().items() if each > save]
        tidying = any(files >= {_INDEX, _UNFINISHED} for files in higher)
        return tidying or bool(higher and not any(map(_DATA.fullmatch, self.storage.list(save.name))))

    def check_untouched(self) -> None:
        """Raise unless nothing here is, or was part of, a checkpoint."""
        traces = [save.name for save in self.checkpoints()] + [*filter(_DATA.fullmatch, self.storage.list())]
        if traces:
            raise RuntimeError(
                f"No checkpoint was found in {self.storage.path()}, yet this process sees {traces[0]} there. "
                f"All ranks must share the folder, and it must be the one that has `{_LATEST}`."
            )

    def raise_not_found(self) -> NoReturn:
        raise FileNotFoundError(f"There is no complete checkpoint in {self.storage.path()}.")

    # The steps of a save

    def begin(self, rank: int, whole_job: bool) -> Save:
        """Step 1. `whole_job` is False for a pipeline stage, which must leave other stages' saves alone."""
        try:
            if checkpoints := self.checkpoints():
                self._adopt(checkpoints[0])
        except (ValueError, RuntimeError) as error:
            raise FileExistsError(f"{error} It is left as it is. Save to another folder.") from None
        number = 1 + max((save.number for save in [*self._listed(), *checkpoints]), default=0)
        save = Save.named(f"shards-{rank}-{number:06}-{uuid.uuid4().hex}")
        self.storage.make_folder(save.name)
        self.storage.put(f"{save.name}/{_UNFINISHED}", b"", save.name)
        # Looked for only now, so that of two stages that begin at once, at least one sees the other.
        if not whole_job and (others := {each.first_rank for each in self._listed()} - {rank}):
            self._remove(save)
            raise FileExistsError(
                f"{self.storage.path()} holds the checkpoint of the model on rank {min(others)}. Give each "
                "stage its own folder."
            )
        return save

    def check_begun(self, save: Save) -> None:
        """Before step 2."""
        if _UNFINISHED not in self.storage.list(save.name):
            self.check_not_overtaken(save)
            raise RuntimeError(
                f"This rank does not see {self.storage.path(save.name)}, which the first rank has made. All "
                "ranks must share the folder. One that is local to each host or process will not do."
            )

    def mark_written(self, save: Save, rank: int, part: Metadata) -> None:
        """The end of step 2."""
        self.storage.put(f"{save.name}/{rank}.written", encode(part, save.name), save.name)

    def commit(self, save: Save, ranks: int, keep: int) -> bool:
        """Steps 3 to 5. Returns False, and does nothing, if some rank's part is not there."""
        names = [f"{rank}.written" for rank in range(ranks)]
        if not self.storage.list(save.name).issuperset(names):
            return False
        try:
            parts = [self._get(f"{save.name}/{name}").metadata for name in names]
            data = encode(merge(parts), save.name)
            self.storage.put(f"{save.name}/{_INDEX}", data, save.name)
            self.check_not_overtaken(save)
            self._publish(save, data)
        except FileNotFoundError:
            if not self.is_committed(save):  # or else another rank was faster, and has tidied up
                raise
        self._tidy(save, keep)
        return True

    def is_committed(self, save: Save) -> bool:
        """Whether step 4 is done, and the save is still there."""
        files = self.storage.list(save.name)
        if _INDEX in files and _UNFINISHED in files:
            return (latest := self._latest_index()) is not None and latest.save == save.name
        return _INDEX in files

    def check_not_overtaken(self, save: Save) -> None:
        if higher := self._whole_above(save):
            raise RuntimeError(
                f"Another job has saved to {self.storage.path()} meanwhile, and its {higher.name} is the "
                "checkpoint. Give each job its own folder."
            )

    def abandon(self, save: Save) -> None:
        """Remove a failed save, unless it is the highest whole one. No rank may still be at work on it."""
        with contextlib.suppress(Exception):  # the failure itself matters more, and the next save tries again
            if _INDEX not in self.storage.list(save.name) or self._whole_above(save):
                self._remove(save)

    def _adopt(self, latest: Save) -> None:
        """Check the save that is to be replaced. One of an earlier version gets an `index`, to be kept."""
        index = self.index_of(latest)
        if not index.has_checksum and self.storage.list(latest.name):
            with contextlib.suppress(FileNotFoundError):  # another job has replaced it
                self.storage.put(f"{latest.name}/{_INDEX}", index.data, latest.name)

    def _publish(self, save: Save, data: bytes) -> None:
        self.storage.put(_LATEST, data, save.name)
        while higher := self._whole_above(save):
            with contextlib.suppress(FileNotFoundError):  # another job is tidying up, so look again
                if index := self._read(f"{higher.name}/{_INDEX}"):
                    self.storage.put(_LATEST, index.data, higher.name)
                    save = higher

    def _tidy(self, save: Save, keep: int) -> None:
        with contextlib.suppress(OSError):  # the checkpoint is safe, and the next save tries again
            saves = self._saves()
            lower = [each for each in saves if each < save]
            kept = [each for each in lower if _INDEX in saves[each]][: keep - 1]
            for each in lower:
                if each not in kept and not self.storage.is_link(each.name):
                    self._remove(each)
            for name in *filter(_WORKING.fullmatch, saves.get(save, ())), _UNFINISHED:
                self.storage.remove(f"{save.name}/{name}")

    def _remove(self, save: Save) -> None:
        """Remove what a save wrote. Anything else stays, and the subfolder with it."""
        with contextlib.suppress(OSError):
            written = [n for n in self.storage.list(save.name) if _DATA.fullmatch(n) or _WORKING.fullmatch(n)]
            for name in _INDEX, *written, _UNFINISHED:
                self.storage.remove(f"{save.name}/{name}")
            self.storage.remove_folder(save.name)

    def _whole_above(self, save: Save) -> Save | None:
        """The highest whole save, if it is higher than this one."""
        seen, higher = None, [each for each in self._listed() if each > save]
        while higher and higher != seen:  # one may be replaced between the two listings
            for each in higher:
                if _INDEX in self.storage.list(each.name):
                    return each
            seen, higher = higher, [each for each in self._listed() if each > save]
        return None

    def _listed(self) -> list[Save]:
        """Newest first."""
        return sorted(map(Save.named, filter(_SAVE.fullmatch, self.storage.list())), reverse=True)

    def _saves(self) -> dict[Save, set[str]]:
        """The names of each one's files, newest first."""
        return {save: self.storage.list(save.name) for save in self._listed()}

    def _latest_index(self) -> Index | None:
        return self._read(_LATEST)

    def _read(self, name: str) -> Index | None:
        try:
            return self._get(name)
        except FileNotFoundError:
            if self.storage.is_link(name):
                raise RuntimeError(f"{self.storage.path(name)} is a link to a file that is gone.") from None
            return None

    def _get(self, name: str) -> Index:
        return Index(self.storage.get(name), self.storage.path(name))
