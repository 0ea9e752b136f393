"""An image's size as the trainers see it, after EXIF rotation, from its header alone.

JPEG and PNG are read here: that is several times faster than Pillow, and also shows truncation.
"""

from __future__ import annotations

import io
import os
import stat
import struct
import warnings
from collections.abc import Callable
from typing import IO, NamedTuple

from ..errors import MemSafeError

__all__ = ["Header", "header_of_bytes", "header_of_file"]

_HEAD = 4096
_MOST_SEGMENTS = 10_000
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_OTHER_FORMATS = ("BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "GIF")
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)  # a named pipe must not block
Read = Callable[[int, int], bytes]


class Header(NamedTuple):
    height: int
    width: int
    rotated: bool = False
    """EXIF has swapped the sides."""
    truncated: bool = False


def header_of_file(path: str) -> Header:
    """Raises FileNotFoundError, or MemSafeError with the reason why the file is no readable image."""
    try:
        descriptor = os.open(path, _FLAGS)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise FileNotFoundError(path) from None
    except OSError as error:
        raise MemSafeError(error.strerror) from None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise MemSafeError("it is not a file")

        def read(start: int, count: int) -> bytes:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, count)

        return _header(read, status.st_size, lambda: open(path, "rb"))
    except OSError as error:
        raise MemSafeError(error.strerror) from None
    finally:
        os.close(descriptor)


def header_of_bytes(data: bytes | memoryview) -> Header:
    return _header(lambda start, count: bytes(data[start : start + count]), len(data), lambda: io.BytesIO(data))


def _header(read: Read, size: int, reopen: Callable[[], IO[bytes]]) -> Header:
    head = read(0, _HEAD)
    if not head:
        raise MemSafeError("it is empty")
    try:
        if head.startswith(b"\xff\xd8\xff"):
            height, width, orientation, truncated = _jpeg(head, read, size)
        elif head.startswith(b"\x89PNG\r\n\x1a\n"):
            height, width, orientation, truncated = _png(head, read, size)
        else:
            height, width, orientation, truncated = _other(head, reopen, size)
    except (IndexError, struct.error):
        raise MemSafeError("it ends inside its header") from None
    if not height or not width:
        raise MemSafeError("its header gives no size")
    return Header(width, height, True, truncated) if 5 <= orientation <= 8 else Header(height, width, False, truncated)


def _jpeg(window: bytes, read: Read, size: int) -> tuple[int, int, int, bool]:
    position, base = 2, 0
    height = width = orientation = 0
    for _ in range(_MOST_SEGMENTS):
        if position + 16 > base + len(window):
            base, window = position, read(position, _HEAD)
        at = position - base
        marker = window[at + 1]
        if window[at] != 0xFF or marker in (0xFF, 0x00, 0x01) or 0xD0 <= marker <= 0xD8:
            position += 1  # padding, or a marker with no body; decoders skip both
            continue
        length = window[at + 2] << 8 | window[at + 3]
        if marker == 0xDA:
            return height, width, orientation, not _has_end(b"\xff\xd9", read, position, size)
        if marker in _FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", window, at + 5)
        elif marker == 0xE1 and not orientation and window.startswith(b"Exif\0\0", at + 4):
            whole = at + 2 + length <= len(window)
            orientation = _orientation(window[at + 10 : at + 2 + length] if whole else read(position + 10, length))
        position += 2 + length
    raise MemSafeError("its JPEG header is corrupt")


def _png(head: bytes, read: Read, size: int) -> tuple[int, int, int, bool]:
    if head[12:16] != b"IHDR":
        raise MemSafeError("its PNG header is corrupt")
    width, height = struct.unpack_from(">II", head, 16)
    position, orientation = 33, 0
    for _ in range(_MOST_SEGMENTS):
        chunk = head[position : position + 8] if position + 8 <= len(head) else read(position, 8)
        if len(chunk) < 8 or chunk[4:] == b"IDAT":
            break
        length = int.from_bytes(chunk[:4], "big")
        if chunk[4:] == b"eXIf":
            orientation = _orientation(read(position + 8, min(length, 1 << 16)))
        position += 12 + length
    return height, width, orientation, not _has_end(b"IEND\xaeB`\x82", read, position, size)


def _other(head: bytes, reopen: Callable[[], IO[bytes]], size: int) -> tuple[int, int, int, bool]:
    from PIL import Image

    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # nothing is decoded, so no size is a danger
    try:
        with reopen() as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(file, formats=_OTHER_FORMATS)
            tags = image.getexif()
            # For TIFF, some versions of Pillow have already swapped the sides.
            width, height = (int(tags[256]), int(tags[257])) if image.format == "TIFF" else image.size
            orientation = int(tags.get(0x0112, 0))
    except Exception:  # Pillow's plugins raise many types
        raise MemSafeError("it is not an image in a format that the trainers read") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    declared = {"BMP": head[2:6], "WEBP": head[4:8]}.get(image.format or "", b"")
    return height, width, orientation, int.from_bytes(declared, "little") > size


def _orientation(tiff: bytes) -> int:
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (table,) = struct.unpack_from(order + "I", tiff, 4)
        for entry in range(struct.unpack_from(order + "H", tiff, table)[0]):
            tag, value = struct.unpack_from(order + "H6xH", tiff, table + 2 + 12 * entry)
            if tag == 0x0112:
                return int(value)
    except struct.error:
        pass
    return 0


def _has_end(mark: bytes, read: Read, start: int, size: int) -> bool:
    """The end mark is nearly always last, but phones append videos and scanners padding."""
    if mark in read(max(start, size - 64), 64):
        return True
    return any(mark in read(position, (1 << 20) + len(mark)) for position in range(start, size, 1 << 20))
