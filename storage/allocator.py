"""The C allocator, for a process that works batch after batch."""

import ctypes
import platform


def keep_freed_memory(mib: int = 128) -> None:
    """Have glibc keep so much of each heap's freed buffers, which the next batch would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(top_pad, mib << 19)  # a thread's spare heap stays mapped too
        ctypes.CDLL(None).mallopt(trim_threshold, mib << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
