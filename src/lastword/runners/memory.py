"""Host memory that is taken from the system only once it is touched, and can be given back."""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections.abc import Iterable
from itertools import groupby


def reserve(size: int) -> mmap.mmap:
    """Zeroed and page-aligned. It is unmapped when the last view of it goes."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def discard(memory: mmap.mmap, block_bytes: int, blocks: Iterable[int]) -> None:
    """Give back the pages that lie wholly within these blocks. They can be written again."""
    if sys.platform == "win32":
        return  # It has no `madvise`, and pages out what is not used.
    for _, run in groupby(enumerate(sorted(blocks)), lambda pair: pair[1] - pair[0]):
        neighbours = [block for _, block in run]
        start, end = neighbours[0] * block_bytes, (neighbours[-1] + 1) * block_bytes
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)


def trim_heap() -> None:
    """Free what is unreachable, and have glibc give its free pages back, as by itself it does not."""
    gc.collect()
    if sys.platform != "linux":
        return
    with contextlib.suppress(AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)
