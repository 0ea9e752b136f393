"""The nested boxes that AVIF, HEIC and JPEG 2000 files are made of."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from .layout import MAX_PARTS, Read


class Box(NamedTuple):
    name: bytes
    start: int
    """Where its content starts."""
    end: int
    """As the box declares it: beyond the end of a truncated file."""


def boxes(read: Read, position: int, end: int) -> Iterator[Box]:
    """The boxes that start between `position` and `end`, without those inside them."""
    for _ in range(MAX_PARTS):
        header = read(position, 16)
        if position + 8 > end or len(header) < 8:
            return
        length, name = struct.unpack_from(">I4s", header)
        header_size = 8
        if length == 0:  # the last box
            length = end - position
        elif length == 1:
            (length,) = struct.unpack_from(">Q", header, 8)
            header_size = 16
        if length < header_size:
            return
        yield Box(name, position + header_size, position + length)
        position += length
