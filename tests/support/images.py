"""Small files whose headers claim any size, for tests that never decode them."""

import io
import struct

from PIL import Image


def encoded(size=(48, 64), form="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    out = io.BytesIO()
    Image.effect_noise(size[::-1], 40).convert("RGB").save(out, form, **options)
    return out.getvalue()


def claiming(size, **options):
    if max(size) > 65535:
        data = encoded((8, 8), "PNG")
        return data[:16] + struct.pack(">II", *size[::-1]) + data[24:]
    data = encoded((8, 8), **options)
    at = data.rindex(b"\xff\xc0\x00\x11") + 5
    return data[:at] + struct.pack(">HH", *size) + data[at + 4 :]
