"""One small image, 30 high and 50 wide, in every format and layout that the header reader tells apart."""

import io
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image

HEIGHT, WIDTH = 30, 50
PIXELS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)
XMP = b"http://ns.adobe.com/xap/1.0/\0<x:xmpmeta xmlns:x='adobe:ns:meta/'/>"


def exif(orientation, order=">"):
    """An EXIF block with one tag, without the `Exif` prefix that JPEG puts before it."""
    mark = b"MM" if order == ">" else b"II"
    return mark + struct.pack(order + "HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)


def exif_with_make(orientation, offset):
    """The camera's make comes first. Its text is at offset 38; editors that shorten the block leave it dangling."""
    make = struct.pack(">HHII", 0x010F, 2, 8, offset)
    return b"MM" + struct.pack(">HIH", 42, 8, 2) + make + exif(orientation)[10:] + b"Camera1\0"


def pillow(form, mode="RGB", **options):
    out = io.BytesIO()
    Image.fromarray(PIXELS).convert(mode).save(out, form, **options)
    return out.getvalue()


def animated(form, **options):
    return pillow(form, save_all=True, append_images=[Image.fromarray(PIXELS[::-1])], **options)


def avif_with_exif(orientation):
    """Pillow moves the orientation out of EXIF into an `irot` box, so another tag stands in while it saves."""
    tag, stand_in = b"\x01\x12\0\x03", b"\x01\x28\0\x03"
    return pillow("AVIF", exif=exif(orientation).replace(tag, stand_in)).replace(stand_in, tag)


def jpeg_with(*segments, **options):
    """A JPEG that starts with these APP1 segments."""
    data = pillow("JPEG", **options)
    return data[:2] + b"".join(b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body for body in segments) + data[2:]


def png_with(kind, body, after_data=False):
    data = pillow("PNG")
    at = len(data) - 12 if after_data else 33
    return (
        data[:at] + struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) + data[at:]
    )


def tiff(bands=3, dtype=np.uint8, orientation=None, **options):
    """Unlike Pillow's compressed files, these have their directory before the pixels."""
    pixels = np.resize(PIXELS, (HEIGHT, WIDTH, bands)).astype(dtype)
    if bands == 1:
        pixels = pixels[..., 0]
    else:
        options.setdefault("planarconfig", "contig")
        pixels = pixels if options["planarconfig"] == "contig" else pixels.transpose(2, 0, 1)
    options.setdefault("photometric", "rgb" if bands >= 3 else "minisblack")
    out = io.BytesIO()
    tifffile.imwrite(out, pixels, extratags=[(0x0112, "H", 1, orientation)] if orientation else [], **options)
    return out.getvalue()


def pam(bands, kind):
    header = f"P7\n# a comment\nWIDTH {WIDTH}\nHEIGHT {HEIGHT}\nDEPTH {bands}\nMAXVAL 255\nTUPLTYPE {kind}\nENDHDR\n"
    return header.encode() + PIXELS[..., :bands].tobytes()


def os2_bmp():
    rows = b"".join(row.tobytes() + b"\0\0" for row in PIXELS)
    return b"BM" + struct.pack("<I4xIIHHHH", 26 + len(rows), 26, 12, WIDTH, HEIGHT, 1, 24) + rows


def run_length_bmp():
    rows = bytes([WIDTH, 7, 0, 0]) * (HEIGHT - 1) + bytes([WIDTH, 7, 0, 1])
    header = struct.pack("<I4xIIiiHHII8xII", 86 + len(rows), 86, 40, WIDTH, HEIGHT, 1, 8, 1, len(rows), 8, 0)
    return b"BM" + header + bytes(range(32)) + rows


def radiance(run_length):
    header = f"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y {HEIGHT} +X {WIDTH}\n".encode()
    row = bytes([2, 2, 0, WIDTH]) + bytes([128 + WIDTH, 120]) * 4 if run_length else b"\x78" * 4 * WIDTH
    return header + row * HEIGHT


def openexr():
    def attribute(name, kind, value):
        return b"%s\0%s\0" % (name, kind) + struct.pack("<I", len(value)) + value

    window = struct.pack("<4i", 0, 0, WIDTH - 1, HEIGHT - 1)
    header = b"".join(
        [
            b"v/1\x01\x02\0\0\0",
            attribute(b"channels", b"chlist", b"Y\0" + struct.pack("<4i", 2, 0, 1, 1) + b"\0"),
            attribute(b"compression", b"compression", b"\0"),
            attribute(b"dataWindow", b"box2i", window),
            attribute(b"displayWindow", b"box2i", window),
            attribute(b"lineOrder", b"lineOrder", b"\0"),
            attribute(b"pixelAspectRatio", b"float", struct.pack("<f", 1)),
            attribute(b"screenWindowCenter", b"v2f", bytes(8)),
            attribute(b"screenWindowWidth", b"float", struct.pack("<f", 1)),
            b"\0",
        ]
    )
    rows = [struct.pack("<2i", y, 4 * WIDTH) + bytes(4 * WIDTH) for y in range(HEIGHT)]
    offsets = [len(header) + 8 * HEIGHT + y * len(rows[0]) for y in range(HEIGHT)]
    return header + struct.pack(f"<{HEIGHT}Q", *offsets) + b"".join(rows)


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def sun_raster():
    return struct.pack(">8I", 0x59A66A95, WIDTH, HEIGHT, 24, PIXELS.size, 1, 0, 0) + PIXELS.tobytes()


# Each maps a name to a function that returns the file.
UPRIGHT = {
    "JPEG": lambda: pillow("JPEG"),
    "JPEG, progressive": lambda: pillow("JPEG", progressive=True),
    "JPEG, CMYK": lambda: pillow("JPEG", "CMYK"),
    "JPEG, long header": lambda: pillow("JPEG", icc_profile=b"x" * 90_000),
    "JPEG, with a thumbnail": lambda: jpeg_with(b"Exif\0\0" + exif(1) + pillow("JPEG")),
    "PNG": lambda: pillow("PNG"),
    "PNG, palette": lambda: pillow("PNG", "P"),
    "PNG, animated": lambda: animated("PNG"),
    "PNG, text after the data": lambda: png_with(b"tEXt", b"Comment\0" + b"x" * 200, after_data=True),
    "BMP": lambda: pillow("BMP"),
    "BMP, 1 bit": lambda: pillow("BMP", "1"),
    "BMP, top down": lambda: patched(pillow("BMP"), 22, struct.pack("<i", -HEIGHT)),
    "BMP, wrong file size": lambda: patched(pillow("BMP"), 2, struct.pack("<I", 10**6)),
    "BMP, OS/2": os2_bmp,
    "BMP, run-length": run_length_bmp,
    "WebP": lambda: pillow("WEBP"),
    "WebP, lossless": lambda: pillow("WEBP", lossless=True),
    "WebP, extended": lambda: pillow("WEBP", exif=exif(1)),
    "WebP, animated": lambda: animated("WEBP"),
    "TIFF": tiff,
    "TIFF, directory last": lambda: pillow("TIFF", compression="tiff_lzw"),
    "TIFF, JPEG": lambda: pillow("TIFF", compression="jpeg"),
    "TIFF, fax": lambda: pillow("TIFF", "1", compression="group4"),
    "TIFF, PackBits": lambda: pillow("TIFF", compression="packbits"),
    "TIFF, CMYK": lambda: pillow("TIFF", "CMYK"),
    "TIFF, two pages": lambda: animated("TIFF"),
    "TIFF, Deflate": lambda: tiff(compression="zlib"),
    "TIFF, LZMA": lambda: tiff(compression="lzma"),
    "TIFF, big-endian strips": lambda: tiff(byteorder=">", rowsperstrip=4),
    "TIFF, tiles": lambda: tiff(tile=(16, 16)),
    "TIFF, large tiles": lambda: tiff(tile=(32, 32)),
    "TIFF, Deflate tiles": lambda: tiff(tile=(16, 16), compression="zlib"),
    "TIFF, BigTIFF": lambda: tiff(bigtiff=True),
    "TIFF, planes": lambda: tiff(planarconfig="separate"),
    "TIFF, 16 bits": lambda: tiff(dtype=np.uint16),
    "TIFF, 16 bits, signed": lambda: tiff(1, np.int16),
    "TIFF, 32 bits": lambda: tiff(1, np.int32),
    "TIFF, float": lambda: tiff(3, np.float32),
    "TIFF, float, grey": lambda: tiff(1, np.float32),
    "TIFF, half": lambda: tiff(3, np.float16),
    "TIFF, Zstandard": lambda: pillow("TIFF", compression="zstd"),
    "TIFF, palette": lambda: pillow("TIFF", "P"),
    "TIFF, YCbCr": lambda: pillow("TIFF", "YCbCr"),
    "TIFF, double": lambda: tiff(3, np.float64),
    **{f"TIFF, {n} bands": lambda n=n: tiff(n, photometric="minisblack") for n in (2, 3, 4, 5, 8)},
    **{f"TIFF, {n} bands of 16 bits": lambda n=n: tiff(n, np.uint16, photometric="minisblack") for n in (2, 4, 5)},
    **{f"TIFF, RGB in {n} bands": lambda n=n: tiff(n) for n in (4, 5)},
    "JPEG 2000": lambda: pillow("JPEG2000"),
    "JPEG 2000, bare": lambda: pillow("JPEG2000", no_jp2=True),
    "GIF": lambda: pillow("GIF"),
    "GIF, animated": lambda: animated("GIF"),
    "AVIF": lambda: pillow("AVIF"),
    "AVIF, alpha": lambda: pillow("AVIF", "LA"),
    "AVIF, animated": lambda: animated("AVIF"),
    "PBM": lambda: pillow("PPM", "1"),
    "PGM": lambda: pillow("PPM", "L"),
    "PGM, 16 bits": lambda: b"P5 50 30 65535\n" + PIXELS[..., :2].tobytes(),
    "PGM, text": lambda: b"P2\n# a comment\n50 30\n255\n" + b"".join(b"%d\n" % value for value in PIXELS[..., 0].flat),
    "PPM": lambda: pillow("PPM"),
    "PAM": lambda: pam(3, "RGB"),
    "PAM, grey": lambda: pam(1, "GRAYSCALE"),
    "PFM": lambda: b"PF\n50 30\n-1.0\n" + PIXELS.astype("<f4").tobytes(),
    "PFM, grey": lambda: b"Pf\n50 30\n-1.0\n" + PIXELS[..., 0].astype("<f4").tobytes(),
    "Sun raster": sun_raster,
    "Radiance": lambda: radiance(run_length=False),
    "Radiance, run-length": lambda: radiance(run_length=True),
    "OpenEXR": openexr,
    "TGA": lambda: pillow("TGA"),
    "HEIC": lambda: pillow("AVIF").replace(b"avif", b"heic").replace(b"av01", b"hvc1"),
    "PCX": lambda: pillow("PCX"),
}
# Each takes an EXIF orientation.
ORIENTED = {
    "JPEG": lambda n: pillow("JPEG", exif=b"Exif\0\0" + exif(n)),
    "JPEG, little-endian": lambda n: jpeg_with(b"Exif\0\0" + exif(n, "<"), progressive=True),
    "JPEG, before XMP": lambda n: jpeg_with(b"Exif\0\0" + exif(n), XMP),
    "JPEG, after XMP": lambda n: jpeg_with(XMP, b"Exif\0\0" + exif(n)),
    "JPEG, first of two": lambda n: jpeg_with(b"Exif\0\0" + exif(n), b"Exif\0\0" + exif(1)),
    "JPEG, second of two": lambda n: jpeg_with(b"Exif\0\0" + exif(1), b"Exif\0\0" + exif(n)),
    "PNG": lambda n: png_with(b"eXIf", exif(n)),
    "PNG, after the data": lambda n: png_with(b"eXIf", exif(n), after_data=True),
    "PNG, with JPEG's prefix": lambda n: png_with(b"eXIf", b"Exif\0\0" + exif(n)),
    "PNG, animated": lambda n: animated("PNG", exif=exif(n)),
    "WebP": lambda n: pillow("WEBP", exif=exif(n)),
    "WebP, with JPEG's prefix": lambda n: pillow("WEBP", exif=b"Exif\0\0" * 2 + exif(n)),
    "WebP, animated": lambda n: animated("WEBP", exif=exif(n)),
    "TIFF": lambda n: tiff(orientation=n),
    "TIFF, 16 bits": lambda n: tiff(1, np.uint16, orientation=n, byteorder=">"),
    "AVIF": lambda n: pillow("AVIF", exif=exif(n)),
    "AVIF, EXIF item": avif_with_exif,
    "JPEG, after an empty EXIF": lambda n: jpeg_with(b"Exif\0\0MM\0*\0\0\0\x08" + bytes(6), b"Exif\0\0" + exif(n)),
    "JPEG, after a broken tag": lambda n: jpeg_with(b"Exif\0\0" + exif_with_make(n, offset=9999)),
    "JPEG, after a sound tag": lambda n: jpeg_with(b"Exif\0\0" + exif_with_make(n, offset=38)),
}
