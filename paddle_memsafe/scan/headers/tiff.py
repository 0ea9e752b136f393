"""TIFF and BigTIFF. OpenCV decodes the first page, so only that is read."""

from __future__ import annotations

import enum
import struct

from ...errors import MemSafeError
from .layout import Layout, Read
from .opencv import Ability, InVersions, Never


class _Tag(enum.IntEnum):
    WIDTH = 256
    HEIGHT = 257
    BITS = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    STRIP_OFFSETS = 273
    ORIENTATION = 274
    BANDS = 277
    STRIP_SIZES = 279
    PLANAR = 284
    TILE_OFFSETS = 324
    TILE_SIZES = 325
    SAMPLE_FORMAT = 339
    JPEG_TABLES = 347  # read only to see that the file holds them


_TAGS = frozenset(_Tag)
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 7: "B", 8: "H", 9: "I", 16: "Q"}
_MAX_ENTRIES = 4096  # libtiff's own limit
_MAX_VALUES = 1 << 20

_UNCOMPRESSED = 1
_USUAL_COMPRESSIONS = (_UNCOMPRESSED, 2, 3, 4, 5, 7, 8, 32773, 32946)  # fax, LZW, JPEG, Deflate and PackBits
_MISSING_COMPRESSIONS = {34925: "LZMA", 50000: "Zstandard"}
_USUAL_PHOTOMETRICS = (0, 1, 2, 3, 5, 6)  # grey, RGB, palette, CMYK and YCbCr
_SEPARATE_PLANES = 2
_FLOATING_POINT = 3

_BIG_TIFF = InVersions("read BigTIFF", since=(4, 6))
_ODD_TILES = InVersions("read a TIFF whose uncompressed tiles are not a multiple of 1 KiB", before=(4, 10))
_RARE_LAYOUT = Ability("read a TIFF of this compression, depth or colour space")
_CUT_PLANES = Ability("decode a TIFF of separate planes that is cut off")

Tags = dict[int, tuple[int, ...]]


def layout(head: bytes, read: Read, size: int) -> Layout:
    big = b"+" in head[2:4]
    tags = _first_directory(head, read, big)
    height, width = _value(tags, _Tag.HEIGHT, 0), _value(tags, _Tag.WIDTH, 0)
    bands = _value(tags, _Tag.BANDS, 1)
    offsets = tags.get(_Tag.TILE_OFFSETS) or tags.get(_Tag.STRIP_OFFSETS, ())
    sizes = tags.get(_Tag.TILE_SIZES) or tags.get(_Tag.STRIP_SIZES, ())
    if len(sizes) == 1 and _Tag.TILE_SIZES not in tags and _value(tags, _Tag.COMPRESSION, 1) == _UNCOMPRESSED:
        # Some scanners write a wrong size for a single strip, so libtiff works it out.
        sizes = (height * ((width * bands * _value(tags, _Tag.BITS, 1) + 7) // 8),)
    in_planes = bands > 1 and _value(tags, _Tag.PLANAR, 1) == _SEPARATE_PLANES
    return Layout(
        height,
        width,
        _value(tags, _Tag.ORIENTATION, 0),
        truncated=any(offset + length > size for offset, length in zip(offsets, sizes)),
        to_decode=_to_decode(tags) or (_BIG_TIFF if big else None),
        to_decode_cut=_CUT_PLANES if in_planes else None,
    )


def _to_decode(tags: Tags) -> Ability | None:
    bands, bits = _value(tags, _Tag.BANDS, 1), _value(tags, _Tag.BITS, 1)
    compression = _value(tags, _Tag.COMPRESSION, _UNCOMPRESSED)
    if bands > 4:
        return Never(f"read a TIFF of {bands} bands")
    if compression in _MISSING_COMPRESSIONS:
        return Never(f"read a TIFF compressed with {_MISSING_COMPRESSIONS[compression]}")
    if compression not in _USUAL_COMPRESSIONS or _value(tags, _Tag.PHOTOMETRIC, -1) not in _USUAL_PHOTOMETRICS:
        return _RARE_LAYOUT
    if _value(tags, _Tag.SAMPLE_FORMAT, 1) == _FLOATING_POINT:
        return Never("read a floating-point TIFF")
    if bits in (32, 64):
        return Never(f"read a TIFF of {bits} bits a sample")
    if bits not in (1, 8, 16):
        return _RARE_LAYOUT
    if compression == _UNCOMPRESSED and _value(tags, _Tag.TILE_SIZES, 0) % 1024:
        return _ODD_TILES
    return None


def _value(tags: Tags, tag: _Tag, default: int) -> int:
    return tags[tag][0] if tag in tags else default


def _first_directory(head: bytes, read: Read, big: bool) -> Tags:
    """The values of the tags in `_Tag`. Raises struct.error if the file ends before them."""
    order = "<" if head.startswith(b"II") else ">"
    pointer = struct.Struct(order + ("Q" if big else "I"))
    counter = struct.Struct(order + ("Q" if big else "H"))
    entry = struct.Struct(order + ("HHQ8s" if big else "HHI4s"))
    (start,) = pointer.unpack_from(head, pointer.size)
    (entries,) = counter.unpack(read(start, counter.size))
    if entries > _MAX_ENTRIES:
        raise MemSafeError("its TIFF header is corrupt")
    table = read(start + counter.size, entries * entry.size)
    tags: Tags = {}
    for index in range(entries):
        tag, kind, count, content = entry.unpack_from(table, index * entry.size)
        if tag in _TAGS and tag not in tags and kind in _INTEGER_TYPES and count:
            values = struct.Struct(f"{order}{min(count, _MAX_VALUES)}{_INTEGER_TYPES[kind]}")
            if values.size > pointer.size:
                content = read(pointer.unpack(content)[0], values.size)
            tags[tag] = values.unpack_from(content)
    return tags
