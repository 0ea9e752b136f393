"""Images in formats that OpenCV never reads. They should be converted, so they must not be taken for junk."""

from __future__ import annotations

import io
import warnings

from ...errors import MemSafeError
from .layout import Layout, Read
from .opencv import Never

_FORMATS = ("PSD", "PCX", "SGI", "DDS", "TGA")
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_HEADER_SIZE = 1 << 20


def layout(head: bytes, read: Read, size: int) -> Layout:
    if head.startswith(_JPEG_XL):
        raise MemSafeError("it is in JPEG XL, which must be converted to PNG or JPEG for the trainers")
    from PIL import Image

    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # only the size is read, so none is a danger
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(read(0, _HEADER_SIZE)), formats=_FORMATS)
    except Exception:  # Pillow's plugins raise many types
        raise MemSafeError("it is not an image in a format that the trainers read") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    return Layout(image.height, image.width, to_decode=Never(f"read {image.format}"))
