"""AVIF, and HEIC, which has the same container. OpenCV rotates by EXIF alone, and ignores the `irot` box."""

from __future__ import annotations

import io
import struct

from ...errors import MemSafeError
from . import exif
from .boxes import Box, boxes
from .layout import Layout, Read
from .opencv import InVersions, Never

_AVIF = InVersions("read AVIF", since=(4, 12), optional_codec=True)
_HEIC = Never("read HEIC")
_VERSION_AND_FLAGS = 4  # bytes at the start of most boxes
_MAX_TABLE_SIZE = 1 << 20


def layout(head: bytes, read: Read, size: int) -> Layout:
    top = list(boxes(read, 0, size))
    brands = head[top[0].start : top[0].end]
    meta = {box.name: box for box in _inside(read, _named(top, b"meta"), _VERSION_AND_FLAGS)}
    properties = _inside(read, _named(_inside(read, _named(list(meta.values()), b"iprp")), b"ipco"))
    sizes = [struct.unpack(">4xII", read(box.start, 12)) for box in _named(properties, b"ispe")]
    if not sizes:
        raise MemSafeError("it is a video, or it ends inside its header")
    width, height = max(sizes, key=lambda sides: sides[0] * sides[1])  # the others are tiles and thumbnails
    pixels = _named(top, b"mdat")
    truncated = any(box.end > size for box in pixels) if pixels else b"idat" not in meta
    if b"avif" not in brands and b"avis" not in brands:
        return Layout(height, width, truncated=truncated, to_decode=_HEIC)
    return Layout(height, width, 0 if truncated else _orientation(read, meta), truncated, _AVIF)


def _named(found: list[Box], name: bytes) -> list[Box]:
    return [box for box in found if box.name == name]


def _inside(read: Read, parents: list[Box], skip: int = 0) -> list[Box]:
    return list(boxes(read, parents[0].start + skip, parents[0].end)) if parents else []


def _orientation(read: Read, meta: dict[bytes, Box]) -> int:
    """EXIF is an item: `iinf` gives its number, and `iloc` its place."""
    if b"iinf" not in meta or b"iloc" not in meta:
        return 0
    count_size = 2 if read(meta[b"iinf"].start, 1) == b"\0" else 4
    for entry in _inside(read, [meta[b"iinf"]], _VERSION_AND_FLAGS + count_size):
        content = read(entry.start, 14)
        item, kind = struct.unpack_from(">4xH2x4s" if content[0] == 2 else ">4xI2x4s", content)
        if kind == b"Exif":
            start, length = _place_of(item, read, meta)
            block = read(start, min(length, exif.MAX_SIZE))
            return exif.orientation(block[4 + int.from_bytes(block[:4], "big") :])
    return 0


def _place_of(item: int, read: Read, meta: dict[bytes, Box]) -> tuple[int, int]:
    """The start and length of an item's first extent (ISO 14496-12, ItemLocationBox)."""
    box = meta[b"iloc"]
    table = io.BytesIO(read(box.start, min(box.end - box.start, _MAX_TABLE_SIZE)))

    def number(size: int) -> int:
        return int.from_bytes(table.read(size), "big")

    version = number(4) >> 24
    offset_size, length_size = divmod(number(1), 16)
    base_size, index_size = divmod(number(1), 16)
    index_size = index_size if version else 0
    id_size = 4 if version == 2 else 2
    for _ in range(min(number(id_size), _MAX_TABLE_SIZE // 8)):
        found = number(id_size) == item
        in_idat = version > 0 and number(2) & 15 == 1
        number(2)  # the data reference
        base, extents = number(base_size), number(2)
        if found:
            number(index_size)
            origin = meta[b"idat"].start if in_idat and b"idat" in meta else 0
            return origin + base + number(offset_size), number(length_size)
        table.seek(extents * (index_size + offset_size + length_size), io.SEEK_CUR)
    return 0, 0
