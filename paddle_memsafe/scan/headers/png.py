"""PNG, still or animated."""

from __future__ import annotations

import struct

from ...errors import MemSafeError
from . import exif
from .layout import MAX_PARTS, Layout, Read, has_end_mark
from .opencv import Ability, InVersions

_FIRST_CHUNK_END = 33
_CHUNK_OVERHEAD = 12  # length, name and checksum

_ROTATE_ANIMATION = InVersions("apply EXIF rotation to an animated PNG", before=(4, 11))
_CUT_ANIMATION = Ability("decode the first frame of an animated PNG that is cut off")
_INVALID_EXIF = InVersions("read a PNG whose eXIf chunk is not valid", since=(4, 8))


def layout(head: bytes, read: Read, size: int) -> Layout:
    name, width, height = struct.unpack_from(">4sII", head, 12)
    if name != b"IHDR":
        raise MemSafeError("its PNG header is corrupt")
    position, orientation = _FIRST_CHUNK_END, 0
    animated = seen_pixels = False
    to_decode = None
    for _ in range(MAX_PARTS):
        start = head[position : position + 12] if position + 12 <= len(head) else read(position, 12)
        if len(start) < 12:
            truncated = True
            break
        length, name, first_word = struct.unpack(">I4sI", start)
        if name == b"IEND":
            truncated = False
            break
        if name == b"IDAT" and not seen_pixels:
            seen_pixels = True
            position = _skip_equal_chunks(read, position, length + _CHUNK_OVERHEAD, start[:8], size)
        elif name == b"acTL":
            animated = first_word > 1
        elif name == b"eXIf" and not orientation:
            block = read(position + 8, min(length, exif.MAX_SIZE))
            orientation = exif.orientation(block)
            if not seen_pixels and not block.startswith((b"II", b"MM")):
                to_decode = _INVALID_EXIF
        position += length + _CHUNK_OVERHEAD
    else:
        truncated = not has_end_mark(b"IEND\xaeB`\x82", read, position, size)
    if animated:
        return Layout(height, width, orientation, truncated, to_decode, _ROTATE_ANIMATION, _CUT_ANIMATION)
    return Layout(height, width, orientation, truncated, to_decode)


def _skip_equal_chunks(read: Read, position: int, stride: int, length_and_name: bytes, size: int) -> int:
    """The position of a late chunk among those as long as the one at `position`.

    EXIF may follow the pixels, which encoders split into thousands of equal chunks. Guessing where the last of them
    lies takes a read or two, where stepping over them would take one each.
    """
    last = (size - position) // stride - 1
    back = 0
    while back < last:
        guess = position + (last - back) * stride
        if read(guess, 8) == length_and_name:
            return guess
        back = 2 * back + 1
    return position
