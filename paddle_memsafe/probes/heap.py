"""Gives memory that the process has freed back to the system."""

from __future__ import annotations

import ctypes
import sys

__all__ = ["trim_heap"]


def trim_heap() -> None:
    """glibc keeps freed blocks for later use, where they still count as resident. Other C libraries need no help."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
