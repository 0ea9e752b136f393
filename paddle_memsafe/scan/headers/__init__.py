"""What `cv2.imdecode(data, cv2.IMREAD_COLOR)`, the trainers' call, will make of an image, without decoding it.

The reader is ours because no library answers that question. imagesize misses truncation. So does Pillow, which is also
several times slower, refuses files that OpenCV reads, and rotates by rules of its own.

Each format's module turns bytes into a `Layout`, which holds only facts about the file. `opencv.py` knows what each
version of OpenCV can do, and `_judge` puts the two together. Damage in the middle of the pixels is not seen.
"""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from ...errors import MemSafeError
from . import avif, bmp, foreign, gif, jpeg, jpeg2000, opencv, png, rasters, tiff, webp
from .layout import BLOCK, Layout, Read

__all__ = ["IMAGE_ENDINGS", "Header", "header_of_bytes", "header_of_file"]

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".gif"),
    *(".avif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".pam", ".pfm", ".ras", ".sr", ".hdr", ".exr"),
    *(".heic", ".heif"),  # OpenCV reads neither, but a folder of phone photos must not pass as empty
)
"""The endings by which a file in a folder counts as an image. Its content alone decides its format, as in OpenCV."""

_READERS: tuple[tuple[bytes | tuple[bytes, ...], Callable[[bytes, Read, int], Layout]], ...] = (
    (b"\xff\xd8\xff", jpeg.layout),
    (b"\x89PNG\r\n\x1a\n", png.layout),
    (b"BM", bmp.layout),
    ((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), tiff.layout),
    (b"RIFF", webp.layout),
    ((b"GIF87a", b"GIF89a"), gif.layout),
    ((b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"), jpeg2000.layout),
    ((b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"), rasters.pnm),
    (b"P7", rasters.pam),
    ((b"PF", b"Pf"), rasters.pfm),
    (b"\x59\xa6\x6a\x95", rasters.sun_raster),
    ((b"#?RADIANCE", b"#?RGBE"), rasters.radiance),
    (b"v/1\x01", rasters.openexr),
)
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)  # a named pipe must not block


class Header(NamedTuple):
    """An image as the installed OpenCV will see it.

    | `decodable` | `truncated` | Meaning |
    |---|---|---|
    | True | False | Sound, as far as headers show |
    | True | True | Cut off, but OpenCV decodes what is there, or may |
    | False | True | Cut off, and OpenCV fails on it |
    | False | False | Sound, but this OpenCV cannot read such a file; `note` says what to do |
    """

    height: int
    width: int
    rotated: bool = False
    """EXIF has swapped the sides."""
    truncated: bool = False
    decodable: bool = True
    note: str | None = None
    """Full sentences: why a sound file cannot be decoded, or else what could not be decided."""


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
        size = status.st_size

        def read(start: int, count: int) -> bytes:
            if start >= size:  # a corrupt header can name any position, and any count
                return b""
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, count if count <= BLOCK else min(count, size - start))

        return _judge(_layout(read, size))
    except OSError as error:
        raise MemSafeError(error.strerror) from None
    finally:
        os.close(descriptor)


def header_of_bytes(data: bytes | memoryview) -> Header:
    """As `header_of_file`, for an image that is already in memory."""
    return _judge(_layout(lambda start, count: bytes(data[start : start + count]), len(data)))


def _layout(read: Read, size: int) -> Layout:
    head = read(0, BLOCK)
    if not head:
        raise MemSafeError("it is empty")
    for signature, reader in _READERS:  # noqa: B007  (the loop picks `reader`)
        if head.startswith(signature):
            break
    else:
        reader = avif.layout if head[4:8] == b"ftyp" else foreign.layout
    try:
        layout = reader(head, read, size)
    except (IndexError, struct.error):
        raise MemSafeError("it ends inside its header") from None
    if layout.height <= 0 or layout.width <= 0:
        raise MemSafeError("its header gives no size")
    return layout


def _judge(layout: Layout) -> Header:
    height, width, orientation, truncated, to_decode, to_rotate, to_decode_cut, note = layout
    rotated = 5 <= orientation <= 8
    decodable = True
    if to_decode is not None:
        available = to_decode.available()
        if available is False:
            # A file that is also cut is past converting, and `truncated` says so.
            return Header(height, width, False, truncated, False, to_decode.refusal())
        if available is None:
            note = to_decode.doubt()
    if rotated and to_rotate is not None:
        available = to_rotate.available()
        rotated = available is not False
        if available is None:
            note = _join(note, f"{to_rotate.doubt()} The size given is that after rotation.")
    if truncated:
        available = False if to_decode_cut is None else to_decode_cut.available()
        decodable = available is not False
        if available is None and to_decode_cut is not None:
            note = _join(note, to_decode_cut.doubt())
    if height * width > opencv.MAX_PIXELS and decodable and opencv.MAX_PIXELS_VARIABLE not in os.environ:
        note = _join(note, opencv.TOO_MANY_PIXELS)
    if rotated:
        height, width = width, height
    return Header(height, width, rotated, truncated, decodable, note)


def _join(note: str | None, sentence: str) -> str:
    return f"{note} {sentence}" if note else sentence
