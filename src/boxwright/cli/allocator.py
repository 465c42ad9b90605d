"""Tuning that suits a process of our own, and that a library must not force on its host."""

import ctypes
import os
import platform


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as PyTorch does on a GPU, unless the user has tuned it.

    By default it unmaps each freed feature map, and faulting the pages in again takes a quarter to
    a half of a step.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
