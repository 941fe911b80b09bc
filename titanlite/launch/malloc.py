"""Settings for glibc's allocator, which reads its own variables only when a process starts."""

import ctypes
import os
import sys
from pathlib import Path

# Their numbers in malloc.h.
TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = -1, -3, -8


def configure_malloc(settings: dict[int, int]) -> None:
    if sys.platform == "linux":
        for number, value in settings.items():
            ctypes.CDLL(None).mallopt(number, value)


def use_huge_pages() -> None:
    """Have torch ask for huge pages for its large tensors. Call this before importing torch.

    A CPU's first step otherwise spends seconds on page faults, as it first touches its memory.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
