"""BMP, from Windows or OS/2."""

from __future__ import annotations

import struct

from ...errors import MemSafeError
from .layout import Layout, Read
from .opencv import Ability

_OS2_HEADER_SIZE = 12
_ONE_PLANE = b"\1\0"
_UNCOMPRESSED = (0, 3)  # plain, or with bit masks
_RUN_LENGTH = (1, 2)

_CUT_RUN_LENGTH = Ability("decode a run-length BMP that is shorter than its header says")
_RARE_CODING = Ability("read a BMP of this depth or compression")


def layout(head: bytes, read: Read, size: int) -> Layout:
    pixels_start, header_size = struct.unpack_from("<II", head, 10)
    if header_size == _OS2_HEADER_SIZE:
        width, height, bits = struct.unpack_from("<HH2xH", head, 18)
        compression = pixels_size = 0
    elif header_size >= 36 and (header_size < size or head[26:28] == _ONE_PLANE):
        width, height, bits, compression, pixels_size = struct.unpack_from("<ii2xHII", head, 18)
    else:
        raise MemSafeError("its BMP header is corrupt")
    height = abs(height)  # negative if the top row comes first
    if compression in _RUN_LENGTH:
        return Layout(height, width, truncated=pixels_start + pixels_size > size, to_decode_cut=_CUT_RUN_LENGTH)
    if compression not in _UNCOMPRESSED or bits not in (1, 4, 8, 16, 24, 32):
        return Layout(height, width, to_decode=_RARE_CODING)
    # The header's own file size is often wrong, and OpenCV ignores it.
    row_size = (width * bits + 31) // 32 * 4
    return Layout(height, width, truncated=pixels_start + height * row_size > size)
