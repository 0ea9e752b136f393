"""What a format's reader returns, and the searches that several readers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .opencv import Ability

BLOCK = 4096
"""Bytes per read. Every reader is handed the first block as `head`."""

MAX_PARTS = 100_000
"""Segments, chunks or boxes to step over before a header counts as corrupt."""

_SEARCH_BLOCK = 1 << 20

Read = Callable[[int, int], bytes]
"""`read(start, count)`, which returns fewer bytes at the end of the file."""


class Layout(NamedTuple):
    """Facts about a file that hold whatever OpenCV is installed. The size is that before rotation."""

    height: int
    width: int
    orientation: int = 0
    """EXIF's value; 5 to 8 swap the sides."""
    truncated: bool = False
    to_decode: Ability | None = None
    """What OpenCV needs to decode the whole file. None: every version does."""
    to_rotate: Ability | None = None
    """What it needs to apply `orientation`. None: every version does."""
    to_decode_cut: Ability | None = None
    """What it needs to decode the file if that is truncated. None: no version does."""
    note: str | None = None


def has_end_mark(mark: bytes, read: Read, start: int, size: int) -> bool:
    """Whether `mark` comes after `start`. It is nearly always last, but phones append videos and scanners padding."""
    if mark in read(max(start, size - 64), 64):
        return True
    return any(mark in read(position, _SEARCH_BLOCK + len(mark)) for position in range(start, size, _SEARCH_BLOCK))
