"""Formats of a short header and then rows of pixels: Netpbm, PFM, Sun raster, Radiance and OpenEXR."""

from __future__ import annotations

import os
import re
import struct

from ...errors import MemSafeError
from .layout import Layout, Read
from .opencv import Ability, InVersions

_NUMBER = rb"(?:\s|#[^\r\n]*[\r\n])+(\d{1,10})"
_BITMAP_HEADER = re.compile(rb"P[14]" + _NUMBER * 2 + rb"\D")
_GREY_OR_COLOUR_HEADER = re.compile(rb"P[2356]" + _NUMBER * 3 + rb"\D")
_PAM_FIELD = re.compile(rb"^\s{0,9}(WIDTH|HEIGHT|DEPTH|MAXVAL)[ \t]+(\d{1,10})", re.M)
_PFM_HEADER = re.compile(rb"P[Ff]\s(\d{1,10})\s(\d{1,10})\s\S+\s")
_RADIANCE_SIZE = re.compile(rb"\n([-+][XY]) (\d{1,10}) ([-+][XY]) (\d{1,10})\n")
_DIGITS_TO_ZEROS = bytes(ord("0") if chr(code) in "0123456789" else ord(" ") for code in range(256))
_TEXT_BLOCK = 1 << 20
_EXR_HEADER_SIZE = 1 << 16
_EXR_VARIABLE = "OPENCV_IO_ENABLE_OPENEXR"

_RARE_PAM = Ability("read a PAM image that is not plain grey or RGB")
_RARE_SUN_RASTER = Ability("read a Sun raster that is compressed or in RGB order")
_RARE_RADIANCE = Ability("read a Radiance image whose rows are stored in this order")
_UNCHECKED_END = "Whether this file is cut off was not checked, since only decoding it would show."


class _OpenExr(Ability):
    """OpenCV 4's wheels have the codec, but switched off. OpenCV 5's do not have it."""

    _CODEC = InVersions("read OpenEXR", before=(5, 0))

    def available(self) -> bool | None:
        switched_on = os.environ.get(_EXR_VARIABLE, "").lower() in ("1", "true")
        return self._CODEC.available() if switched_on else False

    def refusal(self) -> str:
        return f"Only OpenCV 4 reads OpenEXR, and only with {_EXR_VARIABLE}=1. Convert the image to PNG or JPEG."


def pnm(head: bytes, read: Read, size: int) -> Layout:
    """PBM, PGM and PPM: as text (P1 to P3) or binary (P4 to P6)."""
    kind = head[:2]
    header = (_BITMAP_HEADER if kind in (b"P1", b"P4") else _GREY_OR_COLOUR_HEADER).match(head)
    if not header:
        raise MemSafeError("its Netpbm header is corrupt")
    width, height = int(header[1]), int(header[2])
    samples = height * width * (3 if kind in (b"P3", b"P6") else 1)
    if kind == b"P4":
        truncated = header.end() + height * ((width + 7) // 8) > size
    elif kind in (b"P5", b"P6"):
        truncated = header.end() + samples * _sample_size(int(header[3])) > size
    else:
        truncated = _count_numbers(read, header.end(), size, single_digits=kind == b"P1") < samples
    return Layout(height, width, truncated=truncated)


def pam(head: bytes, read: Read, size: int) -> Layout:
    header, end_mark, _ = head.partition(b"ENDHDR\n")
    fields = {name: int(value) for name, value in _PAM_FIELD.findall(header)}
    if not end_mark or len(fields) < 4:
        raise MemSafeError("its PAM header is corrupt")
    height, width, bands = fields[b"HEIGHT"], fields[b"WIDTH"], fields[b"DEPTH"]
    end = len(header + end_mark) + height * width * bands * _sample_size(fields[b"MAXVAL"])
    usual = bands in (1, 3) and fields[b"MAXVAL"] > 1
    return Layout(height, width, truncated=end > size, to_decode=None if usual else _RARE_PAM)


def pfm(head: bytes, read: Read, size: int) -> Layout:
    header = _PFM_HEADER.match(head)
    if not header:
        raise MemSafeError("its PFM header is corrupt")
    width, height = int(header[1]), int(header[2])
    bands = 3 if head.startswith(b"PF") else 1
    note = "OpenCV decodes a grey PFM to one channel, where the trainers expect three." if bands == 1 else None
    return Layout(height, width, truncated=header.end() + 4 * bands * height * width > size, note=note)


def sun_raster(head: bytes, read: Read, size: int) -> Layout:
    width, height, bits, encoding, palette_size = struct.unpack_from(">4xIII4xI4xI", head)
    if encoding > 1:
        return Layout(height, width, to_decode=_RARE_SUN_RASTER)
    row_size = (width * bits + 15) // 16 * 2
    return Layout(height, width, truncated=32 + palette_size + height * row_size > size)


def radiance(head: bytes, read: Read, size: int) -> Layout:
    line = _RADIANCE_SIZE.search(head)
    if not line:
        raise MemSafeError("its Radiance header is corrupt")
    height, width = int(line[2]), int(line[4])
    if (line[1], line[3]) != (b"-Y", b"+X"):
        return Layout(height, width, to_decode=_RARE_RADIANCE)
    if read(line.end(), 2) == b"\x02\x02":  # run-length rows
        return Layout(height, width, note=_UNCHECKED_END)
    return Layout(height, width, truncated=line.end() + 4 * height * width > size)


def openexr(head: bytes, read: Read, size: int) -> Layout:
    window = read(0, _EXR_HEADER_SIZE).partition(b"dataWindow\0box2i\0")[2]
    left, top, right, bottom = struct.unpack_from("<4x4i", window)
    return Layout(bottom - top + 1, right - left + 1, to_decode=_OpenExr("read OpenEXR"), note=_UNCHECKED_END)


def _sample_size(max_value: int) -> int:
    return 2 if max_value > 255 else 1


def _count_numbers(read: Read, start: int, size: int, single_digits: bool) -> int:
    """OpenCV needs a space after the last number too, except in a bitmap, where each digit is a pixel."""
    pattern = b"0" if single_digits else b"0 "
    return sum(
        read(position, _TEXT_BLOCK + len(pattern) - 1).translate(_DIGITS_TO_ZEROS).count(pattern)
        for position in range(start, size, _TEXT_BLOCK)
    )
