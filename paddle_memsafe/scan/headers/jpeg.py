"""JPEG. This is the fast path of `scan`: an ordinary photo takes one read at each end of the file."""

from __future__ import annotations

import struct

from ...errors import MemSafeError
from . import exif
from .layout import BLOCK, MAX_PARTS, Layout, Read, has_end_mark
from .opencv import Ability, InVersions

_BASELINE = 0xC0
_EXTENDED = 0xC1
_PROGRESSIVE = 0xC2
_START_OF_SCAN = 0xDA
_APP1 = 0xE1  # holds EXIF or XMP
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_BODILESS = frozenset([0xFF, 0x00, 0x01, *range(0xD0, 0xD9)])

_LATER_EXIF = InVersions("apply a JPEG's EXIF rotation that follows XMP or other EXIF data", since=(4, 13))
_CUT_SINGLE_SCAN = InVersions("decode a baseline JPEG that is cut off", before=(4, 11))
_CUT_AND_PADDED = Ability("decode a JPEG whose end was overwritten with zeros")
_RARE_CODING = Ability("read a JPEG that is lossless, arithmetic-coded or not of 8 bits")


def layout(head: bytes, read: Read, size: int) -> Layout:
    window, window_start, position = head, 0, 2
    frame = precision = height = width = channels = orientation = app1_count = 0
    to_rotate = None
    for _ in range(MAX_PARTS):
        if position + 16 > window_start + len(window):
            window_start, window = position, read(position, BLOCK)
        at = position - window_start
        marker = window[at + 1]
        if window[at] != 0xFF or marker in _BODILESS:
            position += 1  # padding, or a marker with no body; decoders skip both
            continue
        if marker == _START_OF_SCAN:
            break
        length = window[at + 2] << 8 | window[at + 3]
        if marker in _FRAME_MARKERS:
            frame = marker
            precision, height, width, channels = struct.unpack_from(">BHHB", window, at + 4)
        elif marker == _APP1:
            app1_count += 1
            if not orientation and length > 8 and window.startswith(b"Exif\0\0", at + 4):
                end = at + 2 + length
                block = window[at + 10 : end] if end <= len(window) else read(position + 10, length - 8)
                orientation = exif.orientation(block)
                to_rotate = _LATER_EXIF if app1_count > 1 else None
        position += 2 + length
    else:
        raise MemSafeError("its JPEG header is corrupt")

    to_decode = None if frame <= _PROGRESSIVE and precision == 8 else _RARE_CODING
    if has_end_mark(b"\xff\xd9", read, position, size):
        return Layout(height, width, orientation, False, to_decode, to_rotate)
    channels_in_scan = window[at + 4]
    to_decode_cut: Ability | None = None  # a file of several scans is read to its end mark before any row is returned
    if frame in (_BASELINE, _EXTENDED) and channels_in_scan == channels:
        if position + 8 + 2 * channels > size:
            raise MemSafeError("it ends inside its header")
        to_decode_cut = _CUT_AND_PADDED if read(size - 8, 8) == bytes(8) else _CUT_SINGLE_SCAN
    return Layout(height, width, orientation, True, to_decode, to_rotate, to_decode_cut)
