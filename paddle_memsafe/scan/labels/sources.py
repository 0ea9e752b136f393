"""Tells label formats apart, and reads any of them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from ...errors import MemSafeError, require
from ...text import TextFile
from .coco import coco_samples, mmocr_line, mmocr_samples
from .jsonstream import list_items
from .lists import ocr_line, voc_line
from .sample import Sample, Source

__all__ = ["detect_format", "read_samples"]

_IMAGE_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")
_BY_LINE = {"ocr-det": ocr_line, "ocr-rec": ocr_line, "voc": voc_line, "mmocr-lines": mmocr_line}
_WHOLE = {"coco": coco_samples, "mmocr": mmocr_samples}


def detect_format(images: str, labels: str | None) -> str:
    if os.path.isdir(labels or images) and next(_lmdb_folders(labels or images, deepest=2), None):
        return "lmdb"
    if labels is None:
        return "folder"
    file = TextFile(labels)
    with open(labels, "rb") as raw:
        start = raw.read(4096).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if start.startswith(b"{"):
        if re.match(rb'\{[^{\[]*"file_name"|\{\s*"annotations"[^\n]*\}\r?\n\{', start):
            return "mmocr-lines"
        for key, _ in list_items(file):
            if key in ("images", "annotations", "data_list"):
                return "mmocr" if key == "data_list" else "coco"
        raise MemSafeError(f"{labels} is JSON with no 'images' (COCO) or 'data_list' (MMOCR)")
    lines = [line[:8192] for _, line in itertools.islice(file.lines(), 200) if isinstance(line, str)]
    votes = {
        "voc": sum(bool(re.search(r"\s\S.*\.xml\s*$", line[-512:], re.I)) for line in lines),
        "ocr-det": sum(bool(re.search(r'\t"?\[\s*(\{|\]\s*$)', line)) for line in lines),
    }
    votes["ocr-rec"] = sum("\t" in line for line in lines) - sum(votes.values())
    best = max(votes, key=votes.__getitem__)
    if votes[best] < 1:
        what = "its lines have no tab between the path and the label" if lines else "it holds no text"
        raise MemSafeError(f"cannot tell the format of {labels}: it is not JSON or a VOC list, and {what}")
    return best


def read_samples(source: Source) -> Iterator[Sample]:
    """Raises MemSafeError if the file as a whole cannot be read. A bad entry is a sample with a `problem`."""
    if source.format == "folder":
        yield from _folder_samples(source.images)
    elif source.format == "lmdb":
        yield from _lmdb_samples(source.labels or source.images, source.stores)
    else:
        file = TextFile(source.labels or "")
        if source.format in _WHOLE:
            yield from _WHOLE[source.format](source, file)
        else:
            for number, line in file.lines():
                if isinstance(line, str):
                    yield from _BY_LINE[source.format](source, number, line)
                else:
                    yield Sample(None, number, problem=str(line))
        source.habits.update(file.habits)


def _walk(top: str, deepest: int = 64) -> Iterator[tuple[str, list[str]]]:
    """Folders and their files, in order. Links are followed, but no folder is visited twice."""
    seen = set()
    for folder, children, files in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        fresh = real not in seen and folder[len(top) :].count(os.sep) <= deepest
        seen.add(real)
        children[:] = sorted(name for name in children if fresh and not name.startswith((".", "__MACOSX")))
        if fresh:
            yield folder, files


def _folder_samples(top: str) -> Iterator[Sample]:
    for folder, files in _walk(top):
        prefix = "" if folder == top else os.path.relpath(folder, top) + os.sep
        for name in sorted(files):
            if name.lower().endswith(_IMAGE_ENDINGS) and not name.startswith("._"):
                yield Sample(prefix + name)


def _lmdb_folders(top: str, deepest: int = 64) -> Iterator[str]:
    return (folder for folder, files in _walk(top, deepest) if "data.mdb" in files)


def _lmdb_samples(top: str, stores: Mapping[str, Any]) -> Iterator[Sample]:
    try:
        lmdb = require("lmdb", "lmdb")
    except ModuleNotFoundError as error:
        raise MemSafeError(f"{top} is an LMDB data set; {error}") from None
    for folder in _lmdb_folders(top):
        try:
            lent = stores.get(os.path.realpath(folder))
            with nullcontext(lent) if lent else lmdb.open(folder, readonly=True, lock=False, readahead=False) as store:
                # Reading a page that a cut-off copy lacks would kill this process with a bus error.
                if (store.info()["last_pgno"] + 1) * store.stat()["psize"] > os.path.getsize(f"{folder}/data.mdb"):
                    raise ValueError("data.mdb is truncated")
                with store.begin(buffers=True) as view:
                    count = int(bytes(view.get(b"num-samples", b"no num-samples key")))
                    for index in range(1, min(count, store.stat()["entries"]) + 1):
                        key = f"image-{index:09}"
                        data = view.get(key.encode())
                        whole = data is not None and view.get(b"label-%09d" % index) is not None
                        problem = None if whole else "its image or label key is missing"
                        yield Sample(f"{folder}#{key}", data=data if whole else None, problem=problem)
        except (lmdb.Error, ValueError) as error:
            raise MemSafeError(f"{folder} is not a readable PaddleOCR LMDB: {error}") from None
