"""WebP: lossy, lossless, or extended with metadata or animation."""

from __future__ import annotations

import struct

from ...errors import MemSafeError
from . import exif
from .layout import MAX_PARTS, Layout, Read
from .opencv import InVersions

_ANIMATION_FLAG = 0x02
_EXIF_FLAG = 0x08
_SIDE_MASK = (1 << 14) - 1

_ANIMATION = InVersions("read animated WebP", since=(4, 11))
_ROTATE = InVersions("apply EXIF rotation to WebP", since=(4, 13))


def layout(head: bytes, read: Read, size: int) -> Layout:
    riff_size, kind, first_chunk = struct.unpack_from("<I4s4s", head, 4)
    if kind != b"WEBP":
        raise MemSafeError("it is a sound or video file, not an image")
    truncated = 8 + riff_size > size
    if first_chunk == b"VP8 ":
        width, height = struct.unpack_from("<HH", head, 26)
        return Layout(height & _SIDE_MASK, width & _SIDE_MASK, truncated=truncated)
    if first_chunk == b"VP8L":
        (sides,) = struct.unpack_from("<I", head, 21)
        return Layout((sides >> 14 & _SIDE_MASK) + 1, (sides & _SIDE_MASK) + 1, truncated=truncated)
    if first_chunk != b"VP8X":
        raise MemSafeError("its WebP header is corrupt")
    flags, *sides = struct.unpack_from("<B3x3s3s", head, 20)
    width, height = (int.from_bytes(side, "little") + 1 for side in sides)
    orientation = _orientation(read) if flags & _EXIF_FLAG else 0
    return Layout(height, width, orientation, truncated, _ANIMATION if flags & _ANIMATION_FLAG else None, _ROTATE)


def _orientation(read: Read) -> int:
    position = 12
    for _ in range(MAX_PARTS):
        start = read(position, 8)
        if len(start) < 8:
            break
        name, length = struct.unpack("<4sI", start)
        if name == b"EXIF":
            return exif.orientation(read(position + 8, min(length, exif.MAX_SIZE)))
        position += 8 + length + length % 2
    return 0
