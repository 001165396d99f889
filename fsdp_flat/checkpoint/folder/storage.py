"""The few operations on files that checkpoints need, on a local folder or on a URL of fsspec.

A missing file is a `FileNotFoundError`. No other failure is ever taken for one.
"""

import contextlib
import io
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

#: What `LocalStorage.put` leaves if it is killed.
TEMPORARY = re.compile(r"[0-9a-f]{32}\.tmp")
_BUFFER_BYTES, _FLUSH_BYTES = 2**18, 2**23


class LocalStorage:
    """Whatever a method has written is on the disk when it returns."""

    def __init__(self, folder: str) -> None:
        self._shown = Path(folder)
        self._root = self._shown.absolute()  # a save in the background may outlast a `chdir`

    def path(self, name: str = "") -> str:
        """For messages."""
        return str(self._shown / name)

    def list(self, name: str = "") -> set[str]:
        """The names in a folder. One that does not exist has none."""
        folder = self._root / name
        try:
            return set(os.listdir(folder))
        except FileNotFoundError:
            for link in folder, *folder.parents:
                if link.is_symlink() and not link.exists():
                    raise OSError(f"{link} is a link to {link.readlink()}, which does not exist.") from None
            return set()

    def is_link(self, name: str) -> bool:
        return (self._root / name).is_symlink()

    def make_folder(self, name: str) -> None:
        (self._root / name).mkdir(parents=True)
        _sync(self._root)

    def open(self, name: str) -> IO[bytes]:
        return (self._root / name).open("rb")

    def get(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A new file to stream into. A later `put` to its folder makes its name last, too."""
        with io.BufferedWriter(_EagerFile(self._root / name, "xb"), _BUFFER_BYTES) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def put(self, name: str, data: bytes, scratch: str) -> None:
        """Readers see the old file or the new one, never a part. `scratch` is a folder for the part."""
        temporary = f"{scratch}/{uuid.uuid4().hex}.tmp"
        with self.create(temporary) as file:
            file.write(data)
        (self._root / temporary).replace(self._root / name)
        _sync((self._root / name).parent)

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def remove_folder(self, name: str) -> None:
        """Fails unless it is empty."""
        (self._root / name).rmdir()


class UrlStorage:
    """The same through fsspec. It never renames: an object store shows a file once it is whole."""

    def __init__(self, url: str, filesystem: Any, root: str) -> None:
        self._url, self._files, self._root = url.rstrip("/"), filesystem, root.rstrip("/")

    def path(self, name: str = "") -> str:
        return f"{self._url}/{name}".rstrip("/")

    def list(self, name: str = "") -> set[str]:
        self._files.invalidate_cache()  # other ranks and jobs write here too
        try:
            paths = self._files.ls(self._at(name), detail=False)
        except FileNotFoundError:
            return set()
        return {path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._at(name)}

    def is_link(self, name: str) -> bool:
        return False

    def make_folder(self, name: str) -> None:
        self._files.makedirs(self._at(name), exist_ok=True)

    def open(self, name: str) -> IO[bytes]:
        return self._files.open(self._at(name), "rb")

    def get(self, name: str) -> bytes:
        return self._files.cat_file(self._at(name))

    def create(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._files.open(self._at(name), "wb")

    def put(self, name: str, data: bytes, scratch: str) -> None:
        self._files.pipe_file(self._at(name), data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._at(name))

    def remove_folder(self, name: str) -> None:
        self._files.rmdir(self._at(name))

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")


Storage = LocalStorage | UrlStorage


def storage_at(folder: str | os.PathLike[str]) -> Storage:
    """Touches no file."""
    text = os.fspath(folder)
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/(?!/)", text):
        raise ValueError(
            f"{text} looks like a URL that has lost a slash, as one does in a pathlib.Path. Pass a URL as a "
            f"str. For a local folder of that name, pass './{text}'."
        )
    if not re.match(r"(\w+::)*[a-zA-Z][\w+.-]*://", text):
        return LocalStorage(text)
    import fsspec  # torch requires it
    from fsspec.implementations.local import LocalFileSystem

    try:
        filesystem, root = fsspec.url_to_fs(text)
    except (ValueError, ImportError) as error:
        raise ValueError(f"fsspec cannot open the URL {text}: {error}") from error
    return (
        LocalStorage(root) if isinstance(filesystem, LocalFileSystem) else UrlStorage(text, filesystem, root)
    )


class _EagerFile(io.FileIO):
    """Has the disk write while the rest is serialised, where it would idle until the final `fsync`."""

    _flushed = 0

    def write(self, data: Any) -> int:
        written = super().write(data)
        if sys.platform == "linux" and (waiting := self.tell() - self._flushed) >= _FLUSH_BYTES:
            os.posix_fadvise(self.fileno(), self._flushed, waiting, os.POSIX_FADV_DONTNEED)  # does not wait
            self._flushed += waiting
        return written


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
