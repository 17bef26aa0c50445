"""Tune glibc's allocator for batches. Other C libraries are left as they are."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from malloc.h


def keep_freed_memory() -> None:
    """Reuse the last batch's pages, where glibc would unmap them and fault new ones in."""
    _set(M_MMAP_THRESHOLD, 24 * 2**20)
    _set(M_TRIM_THRESHOLD, 48 * 2**20)


def share_memory_between_threads() -> None:
    """Use one heap, for threads that take turns. Each would otherwise fault in its own."""
    _set(M_ARENA_MAX, 1)


def _set(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
