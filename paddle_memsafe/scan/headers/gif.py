"""GIF."""

from __future__ import annotations

import struct

from .layout import Layout, Read
from .opencv import InVersions

_GIF = InVersions("read GIF", since=(4, 12))
_END = b"\0;"  # an empty block, then the trailer


def layout(head: bytes, read: Read, size: int) -> Layout:
    width, height, flags = struct.unpack_from("<HHB", head, 6)
    # The end mark can also occur among the pixels, so finding it anywhere but last proves nothing.
    complete = read(size - len(_END), len(_END)) == _END or _reaches_trailer(read, 13 + _palette_size(flags))
    return Layout(height, width, truncated=not complete, to_decode=_GIF)


def _palette_size(flags: int) -> int:
    return 3 * (2 << (flags & 7)) if flags & 0x80 else 0


def _reaches_trailer(read: Read, position: int) -> bool:
    while True:
        start = read(position, 10)
        if start.startswith(b"!"):  # an extension
            position += 2
        elif start.startswith(b",") and len(start) == 10:  # a frame
            position += 11 + _palette_size(start[9])
        else:
            return start.startswith(b";")
        while (length := read(position, 1)) not in (b"", b"\0"):
            position += 1 + length[0]
        position += 1
