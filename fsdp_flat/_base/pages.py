"""What we ask of Linux and glibc about the pages under CPU tensors."""

import ctypes
import functools
import mmap
import os
import platform
import sys
import weakref
from typing import BinaryIO

import torch

#: Whether the heap can be trimmed, without which `Mapper` is of no use.
HAS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
#: A trim makes the next forward fault its pages in again, so one stands for this many mapped bytes.
_TRIM_BYTES = 2**27
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23
_PROT_NONE, _MAP_NORESERVE, _MFD_CLOEXEC = 0, 0x4000, 1
#: The last byte of an entry of `/proc/self/pagemap`, for a page that is absent (bits 7 and 6 are clear)
#: or is the file's own (bit 5).
_NOT_PRIVATE = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)
#: The length of each live mapping that `map_file` has made, by its address.
_MAPPINGS: dict[int, int] = {}


class Mapper:
    """Hands out memory beside the heap, and makes the heap give up its free pages in return.

    The holes that activations leave in the heap are too small for a large tensor, and stay resident.
    """

    def __init__(self) -> None:
        self._since_trim = 0

    def map(self, nbytes: int) -> torch.Tensor:
        """Bytes that go back to the system when they are freed."""
        self._since_trim += nbytes
        if self._since_trim >= _TRIM_BYTES:
            self._since_trim = 0
            trim_heap()
        memory = torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8)
        _advise(memory, _MADV_HUGEPAGE)  # a hint, which a kernel without huge pages refuses
        return memory


MAPPER = Mapper()


def trim_heap() -> None:
    """Give the heap's free pages back to the system, also those between blocks in use."""
    if HAS_GLIBC:
        _libc().malloc_trim(ctypes.c_size_t(0))


def anonymous_file(name: str, nbytes: int) -> BinaryIO:
    """A file of zeros in memory, which only this user can open."""
    # Through libc, because conda-forge's Python is built without `os.memfd_create`.
    descriptor = _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC))
    file = os.fdopen(descriptor, "r+b", buffering=0)
    try:
        os.fchmod(descriptor, 0o600)
        file.truncate(nbytes)
    except OSError:
        file.close()
        raise
    return file


def map_file(file: BinaryIO, nbytes: int, *, copy_on_write: bool) -> torch.UntypedStorage:
    """Map a file for this process alone: a forked child crashes if it touches the mapping."""
    libc, length = _libc(), ctypes.c_size_t(nbytes)
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if copy_on_write else mmap.MAP_SHARED
    # Inaccessible at first, or under `mlockall` Linux would copy every page of a private mapping.
    address = _checked(libc.mmap(None, length, _PROT_NONE, flags, file.fileno(), ctypes.c_long(0)))
    memory = (ctypes.c_char * nbytes).from_address(address)
    _MAPPINGS[address] = nbytes
    weakref.finalize(memory, _unmap, address).atexit = False
    if copy_on_write:
        libc.munlock(memory, length)
    _checked(libc.mprotect(memory, length, mmap.PROT_READ | mmap.PROT_WRITE))
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _unmap(address: int) -> None:
    _libc().munmap(ctypes.c_void_p(address), ctypes.c_size_t(_MAPPINGS.pop(address)))


def _bar_mappings() -> None:
    # The child could write its parent's weights, and would see them change as the parent trains on.
    for address, nbytes in list(_MAPPINGS.items()):
        _libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _PROT_NONE)


os.register_at_fork(after_in_child=_bar_mappings)


def drop_private_pages(address: int, nbytes: int) -> None:
    """Make a copy-on-write mapping show the file's bytes again, whoever has written or locked its pages."""
    if _may_have_private_pages(address, nbytes):  # asking costs a fifteenth of faulting the pages in again
        start, length = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
        _libc().munlock(start, length)
        _checked(_libc().madvise(start, length, mmap.MADV_DONTNEED))


def _may_have_private_pages(address: int, nbytes: int) -> bool:
    first, count = address // mmap.PAGESIZE, -(-nbytes // mmap.PAGESIZE)
    try:
        pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:  # a sandbox's kernel may have none
        return True
    try:
        entries = os.pread(pagemap, 8 * count, 8 * first)
    finally:
        os.close(pagemap)
    flags = entries[7 if sys.byteorder == "little" else 0 :: 8]
    return len(flags) < count or bool(flags.translate(None, _NOT_PRIVATE))


def prefault(tensor: torch.Tensor) -> None:
    """Get the pages of a tensor that is about to be written in one call, not one fault each."""
    _advise(tensor, _MADV_POPULATE_WRITE)  # a hint, which kernels before 5.14 refuse


def _advise(tensor: torch.Tensor, advice: int) -> None:
    skew = tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() - skew), ctypes.c_size_t(tensor.nbytes + skew)
    _libc().madvise(start, length, advice)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc
