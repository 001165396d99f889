"""What we ask of Linux and glibc about the pages under CPU tensors."""

import ctypes
import functools
import mmap
import platform
import sys

import torch

#: Whether the heap can be trimmed, without which `Mapper` is of no use.
HAS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
#: A trim makes the next forward fault its pages in again, so one stands for this many mapped bytes.
_TRIM_BYTES = 2**27
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23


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


def forget_writes(guarded: torch.Tensor) -> None:
    """Drop the private pages under a copy-on-write mapping, so that it shows the shared bytes again."""
    if not _advise(guarded, mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "cannot drop the private pages of a shared segment")


def prefault(tensor: torch.Tensor) -> None:
    """Get the pages of a tensor that is about to be written in one call, not one fault each."""
    _advise(tensor, _MADV_POPULATE_WRITE)  # a hint, which kernels before 5.14 refuse


def _advise(tensor: torch.Tensor, advice: int) -> bool:
    skew = tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() - skew), ctypes.c_size_t(tensor.nbytes + skew)
    return not _libc().madvise(start, length, advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
