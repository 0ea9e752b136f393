"""Gives memory that the process has freed back to the system."""

from __future__ import annotations

import ctypes
import sys

__all__ = ["map_large_blocks", "trim_heap"]

_M_MMAP_THRESHOLD = -3
_LARGE_BLOCK = 1 << 20


def trim_heap() -> None:
    """glibc keeps freed blocks for later use, where they still count as resident. Other C libraries need no help."""
    _call_glibc("malloc_trim", 0)


def map_large_blocks() -> None:
    """From now on, give each large block its own mapping. That is slower, but a freed one then counts for no rlimit."""
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _LARGE_BLOCK)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
