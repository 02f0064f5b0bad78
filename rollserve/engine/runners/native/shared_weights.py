"""Packed weights that a model's workers share, and that outlive a worker's crash.

The front-end holds a file in memory for each model, and every worker inherits it. Workers load the same networks in
the same order, and pack each into a region of its own. Packing is deterministic, so a later worker only repeats the
allocations, and finds the weights in them. A region begins with a header, which has a digest once the region is full.
"""

import ctypes
import fcntl
import hashlib
import logging
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.interface import WeightsFile
from rollserve.engine.runners.memory import HUGE_PAGE, reserve

logger = logging.getLogger(__name__)

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # since Linux 6.1

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class Region:
    """Without a file, its memory is the process's own."""

    file: int | None = None
    end: int = 0
    is_full: bool = False
    parts: list[NDArray[np.uint8]] = field(default_factory=list)

    def reserve(self, num_bytes: int) -> NDArray[np.uint8]:
        size = num_bytes + -num_bytes % HUGE_PAGE
        if self.file is None:
            return reserve(num_bytes)
        part = reserve(size)
        if not self.is_full:
            os.ftruncate(self.file, self.end + size)
        # Python's mmap takes no address, and only an aligned mapping can have huge pages.
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(*_span(part), protection, flags, self.file, ctypes.c_long(self.end)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.end += size
        self.parts.append(part)
        return part

    def seal(self) -> None:
        """Forbids writing. Shared memory gets huge pages only by being copied, which serving need not wait for."""

        def collapse() -> None:
            for part in self.parts:
                _libc.madvise(*_span(part), _MADV_COLLAPSE)

        for part in self.parts:
            _libc.mprotect(*_span(part), mmap.PROT_READ)
        threading.Thread(target=collapse, name="huge pages", daemon=True).start()


def packed_bytes(shared: WeightsFile) -> int:
    """What other workers have packed already."""
    return 0 if shared.descriptor is None else os.fstat(shared.descriptor).st_blocks * 512


@contextmanager
def next_region(shared: WeightsFile, key: str) -> Iterator[Region]:
    """`key` must change with everything that the packed weights depend on."""
    if (file := shared.descriptor) is None:
        yield Region()
        return
    digest, start = hashlib.sha256(key.encode(errors="replace")).digest(), shared.offset
    with _locked(file):
        found = os.pread(file, len(digest), start)
        if any(found) and found != digest:
            logger.warning("the model's files have changed since it was loaded, so this worker shares no weights")
            shared.descriptor = None
            yield Region()
            return
        region = Region(file, start + HUGE_PAGE, is_full=found == digest)
        if not region.is_full:
            os.ftruncate(file, start)  # A worker may have died while it packed.
        try:
            yield region
        except BaseException:
            if not region.is_full:
                os.ftruncate(file, start)
            raise
        os.pwrite(file, digest, start)
    shared.offset = region.end
    region.seal()


@contextmanager
def _locked(file: int) -> Iterator[None]:
    """A record lock belongs to a process, and ends with it. A flock would belong to all that inherit the file."""
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)


def _span(part: NDArray[np.uint8]) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(part.nbytes)
