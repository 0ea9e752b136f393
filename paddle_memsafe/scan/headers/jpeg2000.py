"""JPEG 2000, as a bare code stream or in a JP2 file."""

from __future__ import annotations

import struct

from ...errors import MemSafeError
from .boxes import boxes
from .layout import BLOCK, Layout, Read, has_end_mark
from .opencv import Ability

_CODE_STREAM = b"\xff\x4f\xff\x51"
_USUAL_CHANNELS = (b"\x07\x01\x01", b"\x0f\x01\x01")  # unsigned, of 8 or 16 bits, at full resolution
_RARE_LAYOUT = Ability("read a JPEG 2000 image with this offset or these channels")


def layout(head: bytes, read: Read, size: int) -> Layout:
    start = 0
    if not head.startswith(_CODE_STREAM):
        start = next((box.start for box in boxes(read, 0, size) if box.name == b"jp2c"), size)
        head = read(start, BLOCK)
    signature, right, bottom, left, top, count = struct.unpack_from(">4s4xIIII16xH", head)
    if signature != _CODE_STREAM:
        raise MemSafeError("its JPEG 2000 header is corrupt")
    usual = left == top == 0 and count <= 4 and any(head.startswith(kind * count, 42) for kind in _USUAL_CHANNELS)
    truncated = not has_end_mark(b"\xff\xd9", read, start, size)
    return Layout(bottom - top, right - left, truncated=truncated, to_decode=None if usual else _RARE_LAYOUT)
