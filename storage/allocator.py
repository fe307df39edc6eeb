"""The C allocator, for a process that works batch after batch."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's buffers to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(top_pad, 64 << 20)  # a thread's spare heap stays mapped too
        ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
