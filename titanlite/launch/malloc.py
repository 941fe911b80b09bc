"""Settings for glibc's allocator, which reads its own variables only when a process starts."""

import ctypes
import sys

# Their numbers in malloc.h.
TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = -1, -3, -8


def configure_malloc(settings: dict[int, int]) -> None:
    if sys.platform == "linux":
        for number, value in settings.items():
            ctypes.CDLL(None).mallopt(number, value)
