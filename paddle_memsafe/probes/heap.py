"""Gives memory that the process has freed back to the system."""

from __future__ import annotations

import ctypes
import os
import platform
import sys

__all__ = ["MAP_LARGE_BLOCKS", "heap_can_fragment", "map_large_blocks", "trim_heap"]

_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 1 << 20
_THRESHOLD_VARIABLE = "MALLOC_MMAP_THRESHOLD_"
MAP_LARGE_BLOCKS = f"{_THRESHOLD_VARIABLE}={_LARGE_BLOCK}"
"""Before a command, this does what `map_large_blocks` does."""


def heap_can_fragment() -> bool:
    """By default glibc puts blocks of up to 32 MiB in its heap, where tensors of changing sizes leave large holes."""
    return platform.libc_ver()[0] == "glibc" and _THRESHOLD_VARIABLE not in os.environ


def trim_heap() -> None:
    """glibc keeps freed blocks for later use, where they still count as resident. Other C libraries need no help."""
    _call_glibc("malloc_trim", 0)


def map_large_blocks() -> None:
    """From now on, give each large block its own mapping. That is slower, but a freed one then counts for no rlimit."""
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _LARGE_BLOCK)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
