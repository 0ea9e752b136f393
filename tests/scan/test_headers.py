"""The header reader against the real `cv2.imdecode`. To try another OpenCV, put it first on PYTHONPATH."""

import os
import struct
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
import skimage

from paddle_memsafe import MemSafeError
from paddle_memsafe.scan.headers import IMAGE_ENDINGS, Header, header_of_bytes, header_of_file, opencv, png
from tests.support.image_formats import HEIGHT, ORIENTED, UPRIGHT, WIDTH, exif, pillow, png_with
from tests.support.images import claiming
from tests.support.process import python

# The only files about which the reader may be in doubt.
DOUBTFUL_WHEN_WHOLE = {"PFM, grey", "Radiance, run-length"}
DOUBTFUL_WHEN_CUT = {"PNG, animated", "BMP, run-length", "TIFF, planes", "Radiance, run-length"}


def decoded_size(data):
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        return None
    return None if image is None else image.shape[:2]


def predicted_size(header):
    return (header.height, header.width) if header.decodable else None


@pytest.mark.trainer
@pytest.mark.parametrize("padding", [0, 500])
@pytest.mark.parametrize("name", UPRIGHT)
def test_sound_files(name, padding, tmp_path):
    data = UPRIGHT[name]() + bytes(padding)
    header = header_of_bytes(data)
    assert predicted_size(header) == decoded_size(data)
    assert header[:4] == (HEIGHT, WIDTH, False, False)
    if header.decodable:
        assert (header.note is not None) == (name in DOUBTFUL_WHEN_WHOLE)
    else:
        assert "Convert the image" in header.note
    (tmp_path / "any.jpg").write_bytes(data)
    assert header_of_file(str(tmp_path / "any.jpg")) == header


@pytest.mark.trainer
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ORIENTED)
def test_rotation(name, orientation):
    data = ORIENTED[name](orientation)
    header = header_of_bytes(data)
    assert predicted_size(header) == decoded_size(data)
    assert header.rotated == (header.height == WIDTH)
    assert not header.truncated
    assert (header.note is None) == header.decodable


@pytest.mark.trainer
@pytest.mark.parametrize("name", UPRIGHT)
def test_cut_files(name):
    whole = UPRIGHT[name]()
    for length in [*range(1, len(whole), len(whole) // 60), len(whole) - 13, len(whole) - 2, len(whole) - 1]:
        data = whole[:length]
        try:
            header = header_of_bytes(data)
        except MemSafeError:
            assert decoded_size(data) is None, length
            continue
        if header.decodable and header.note and name in DOUBTFUL_WHEN_CUT:
            continue
        assert predicted_size(header) == decoded_size(data), length
        if decoded_size(whole) and not header.decodable:
            assert header.truncated, length


@pytest.mark.parametrize("name", ["JPEG", "JPEG, with a thumbnail", "PNG, animated", "BMP, run-length", "TIFF, planes"])
def test_a_cut_is_reported_even_if_opencv_may_decode_the_rest(name):
    assert header_of_bytes(UPRIGHT[name]()[:-20]).truncated


@pytest.mark.trainer
def test_a_download_that_stopped_in_a_preallocated_file_is_not_called_undecodable():
    data = pillow("JPEG")[:-500] + bytes(5000)
    header = header_of_bytes(data)
    assert predicted_size(header) == decoded_size(data)
    assert header.truncated


@pytest.mark.trainer
def test_files_that_others_wrote():
    folders = [Path(skimage.__file__).with_name("data"), Path(matplotlib.get_data_path())]
    paths = [path for folder in folders for path in folder.rglob("*") if path.suffix in IMAGE_ENDINGS]
    assert len(paths) > 30
    for path in paths:
        header = header_of_file(str(path))
        assert (predicted_size(header), header.truncated) == (decoded_size(path.read_bytes()), False), path


@pytest.mark.trainer
def test_exif_after_many_png_chunks_is_found_in_a_few_reads():
    pixels = np.random.default_rng(0).integers(0, 256, (600, 900, 3), dtype=np.uint8)
    plain = cv2.imencode(".png", pixels)[1].tobytes()
    chunk_and_end = png_with(b"eXIf", exif(6), after_data=True)[len(pillow("PNG")) - 12 :]
    data = plain[:-12] + chunk_and_end
    assert data.count(b"IDAT") > 100
    assert predicted_size(header_of_bytes(data)) == decoded_size(data) == (900, 600)
    reads = []
    png.layout(data[:4096], lambda start, count: reads.append(start) or data[start : start + count], len(data))
    assert len(reads) < 10


@pytest.mark.parametrize(
    ("versions", "rotated", "note"),
    [
        ([(4, 10)], False, None),
        ([(4, 6), (4, 10)], False, None),
        ([(4, 13)], True, None),
        ([(9, 0)], True, None),
        ([], True, "no OpenCV package was found"),
        ([(3, 4)], True, "the installed one (3.4)"),
        ([(4, 10), (5, 1)], True, "the installed one (4.10 or 5.1)"),
    ],
)
def test_the_installed_version_decides_or_there_is_a_note(monkeypatch, versions, rotated, note):
    monkeypatch.setattr(opencv, "installed_versions", lambda: versions)
    header = header_of_bytes(ORIENTED["WebP"](6))
    assert header.rotated == rotated
    assert note in header.note if note else header.note is None


def test_without_opencv_only_what_differs_by_version_gets_a_note(monkeypatch):
    monkeypatch.setattr(opencv, "installed_versions", tuple)
    assert header_of_bytes(ORIENTED["JPEG"](6)) == Header(WIDTH, HEIGHT, rotated=True)
    assert header_of_bytes(pillow("PNG")[:-99]) == Header(HEIGHT, WIDTH, truncated=True, decodable=False)
    for data in (pillow("JPEG")[:-99], pillow("AVIF"), pillow("GIF")):
        header = header_of_bytes(data)
        assert header.decodable
        assert header.note.endswith("no OpenCV package was found here.")


def test_a_missing_format_names_what_to_install(monkeypatch):
    monkeypatch.setattr(opencv, "installed_versions", lambda: [(4, 10)])
    assert header_of_bytes(pillow("AVIF")).note == (
        "The installed OpenCV (4.10) cannot read AVIF. "
        "Convert the image to PNG or JPEG, or install opencv-python>=4.12 if your trainer allows it."
    )


@pytest.mark.trainer
def test_openexr_when_it_is_switched_on(tmp_path):
    (tmp_path / "a.exr").write_bytes(UPRIGHT["OpenEXR"]())
    code = """
import json, sys
from paddle_memsafe.scan.headers import header_of_file
predicted, imported = header_of_file("a.exr").decodable, "cv2" in sys.modules
import cv2, numpy
print("RESULT", json.dumps([imported, predicted, cv2.imdecode(numpy.fromfile("a.exr", "u1"), 1) is not None]))
"""
    imported, predicted, decoded = python("-c", code, cwd=tmp_path, env={"OPENCV_IO_ENABLE_OPENEXR": "1"}).result
    assert predicted == decoded
    assert not imported


def test_more_pixels_than_opencv_allows(monkeypatch):
    assert "OPENCV_IO_MAX_IMAGE_PIXELS" in header_of_bytes(claiming((40_000, 40_000))).note
    monkeypatch.setenv("OPENCV_IO_MAX_IMAGE_PIXELS", str(2**40))
    assert header_of_bytes(claiming((40_000, 40_000))).note is None


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (bytes(5000), "not an image"),
        (b"BMW owners' club, list of members\n" * 9, "BMP header is corrupt"),
        (b"RIFF\x24\0\0\0WAVEfmt ", "sound or video"),
        (b"\xff\x0a\x00\x00", "JPEG XL"),
        (b"\xff\xd8\xff\xe0\x00\x10JF", "ends inside its header"),
        (b"II+\0\x08\0\0\0" + struct.pack("<Q", 2**64 - 1), "ends inside its header"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_what_is_no_image(tmp_path, data, reason):
    (tmp_path / "a.jpg").write_bytes(data)
    with pytest.raises(MemSafeError, match=reason):
        header_of_file(str(tmp_path / "a.jpg"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for path in (tmp_path, tmp_path / "pipe.jpg"):
        with pytest.raises(MemSafeError, match="not a file"):
            header_of_file(str(path))
    with pytest.raises(FileNotFoundError):
        header_of_file(str(tmp_path / "none.jpg"))
