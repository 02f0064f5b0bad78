"""Memory that costs nothing until it is written."""

import contextlib
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20


def reserve(num_bytes: int, *, huge_pages: bool = True) -> NDArray[np.uint8]:
    """Maps zeroed bytes from the kernel. Huge pages spare a streaming read most of its TLB misses."""
    pages = mmap.mmap(-1, num_bytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build.
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    return memory[start : start + num_bytes]


class Arena:
    """Places many tensors in a few large reservations. Each tensor starts on a cache line."""

    _ALIGNMENT = 64

    def __init__(self, reservation: int, source: Callable[[int], NDArray[np.uint8]] = reserve) -> None:
        self._reservation, self._reserve = reservation, source
        self._rest = np.empty(0, np.uint8)

    def take(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > len(self._rest):
            self._rest = self._reserve(max(num_bytes, self._reservation))
        taken, self._rest = self._rest[:num_bytes], self._rest[num_bytes + -num_bytes % self._ALIGNMENT :]
        return taken

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        placed = self.take(array.nbytes).view(array.dtype).reshape(array.shape)
        placed[...] = array
        return placed
