"""The orientation in an EXIF block, found as OpenCV finds it."""

from __future__ import annotations

import struct

MAX_SIZE = 1 << 16
"""As much as a JPEG segment holds. The orientation comes early in the block."""

_ORIENTATION = 0x0112
_TEXT_TAGS = (0x010E, 0x010F, 0x0110)  # description, make and model, which come before the orientation


def orientation(block: bytes) -> int:
    """1 to 8, or 0 if there is none. `block` starts at the byte order mark, after any `Exif` prefix."""
    if not block.startswith((b"II", b"MM")):
        return 0
    order = "<" if block.startswith(b"II") else ">"
    try:
        (table,) = struct.unpack_from(order + "I", block, 4)
        for entry in range(struct.unpack_from(order + "H", block, table)[0]):
            at = table + 2 + 12 * entry
            tag, value = struct.unpack_from(order + "H6xH", block, at)
            if tag == _ORIENTATION:
                return int(value)
            if tag in _TEXT_TAGS and len(block) < MAX_SIZE:
                length, offset = struct.unpack_from(order + "II", block, at + 4)
                if length > 4 and offset + length > len(block):
                    break  # OpenCV gives up at a text that lies outside the block
    except struct.error:
        pass
    return 0
