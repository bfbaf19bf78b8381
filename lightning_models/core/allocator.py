"""Letting the C library's allocator reuse large blocks."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Have this process keep the memory that it frees, which speeds large networks on a CPU up by as much as a half.

    glibc hands each large block back to the kernel, so every large tensor is paid for again, page by page. This
    affects the whole process, and so only the command line does it unasked. With another C library it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
