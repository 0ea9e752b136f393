"""PaddleOCR's labels: a text file with a line for each image, or an LMDB."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from ...errors import MemSafeError, require
from .paths import walk
from .sample import LabelFormat, Sample, Source, polygon_of
from .text_lists import label_lines

__all__ = ["lmdb_folders", "lmdb_samples", "ocr_samples", "paths_in"]

_IGNORED_TEXTS = ("*", "###")


def ocr_samples(source: Source) -> Iterator[Sample]:
    """Each line holds a path, a delimiter, and boxes as JSON (for detection) or the text (for recognition)."""
    has_boxes = source.format is LabelFormat.OCR_DETECTION
    for number, text, _ in label_lines(source.text, source.quirks):
        name, delimiter, label = text.partition(source.delimiter)
        if not delimiter:
            expected = "tab" if source.delimiter == "\t" else repr(source.delimiter)
            problem = f"there is no {expected} between the path and the label in {text!r:.60}"
            yield Sample(None, number, problem=problem)
            continue
        sample = Sample(name, number)
        if has_boxes:
            _read_boxes(sample, label.partition(source.delimiter)[0])
        if name.startswith("["):
            yield from (replace(sample, name=path) for path in paths_in(name))
        else:
            yield sample


def paths_in(column: str) -> list[str]:
    """A line's first column is a path, or a JSON list of paths that share the label."""
    try:
        paths = json.loads(column) if column.startswith("[") else None
    except (ValueError, RecursionError):
        paths = None
    return paths if paths and all(isinstance(path, str) for path in paths) else [column]


def _read_boxes(sample: Sample, label: str) -> None:
    try:
        boxes = json.loads(label)
        if not isinstance(boxes, list):
            raise TypeError
        sample.instances = len(boxes)
        polygons = [(polygon_of(box["points"]), box["transcription"]) for box in boxes]
        sample.polygons = [polygon for polygon, text in polygons if text not in _IGNORED_TEXTS]
        if not boxes:
            sample.problem = "it has no boxes, so PaddleOCR silently uses another sample in its place"
            sample.tolerated = True
    except json.JSONDecodeError as error:
        sample.problem = f"the label is not valid JSON ({error.msg} at character {error.pos + 1})"
        if label.startswith('"'):
            sample.problem += "; a spreadsheet seems to have put quotes around it"
    except RecursionError:
        sample.problem = "the label nests too deeply"
    except KeyError as error:
        sample.problem = f"a box has no {error}"
    except ValueError as error:
        sample.problem = str(error)
    except TypeError:
        sample.problem = "the label is not a list of boxes with points and a transcription"


def lmdb_folders(top: str, deepest: int = 64) -> Iterator[str]:
    return (folder for folder, files in walk(top, deepest) if "data.mdb" in files)


def lmdb_samples(source: Source) -> Iterator[Sample]:
    top = source.labels or source.images
    try:
        lmdb = require("lmdb", "lmdb")
    except ModuleNotFoundError as error:
        raise MemSafeError(f"{top} is an LMDB data set; {error}") from None
    for folder in lmdb_folders(top):
        try:
            lent = source.open_lmdbs.get(os.path.realpath(folder))
            with nullcontext(lent) if lent else lmdb.open(folder, readonly=True, lock=False, readahead=False) as store:
                # Reading a page that a cut-off copy lacks would kill this process with a bus error.
                if (store.info()["last_pgno"] + 1) * store.stat()["psize"] > os.path.getsize(f"{folder}/data.mdb"):
                    raise ValueError("data.mdb is truncated")
                with store.begin(buffers=True) as view:
                    count = int(bytes(view.get(b"num-samples", b"no num-samples key")))
                    for index in range(1, min(count, store.stat()["entries"]) + 1):
                        key = f"image-{index:09}"
                        data = view.get(key.encode())
                        if data is not None and view.get(b"label-%09d" % index) is not None:
                            yield Sample(f"{folder}#{key}", data=data)
                        else:
                            yield Sample(f"{folder}#{key}", problem="its image or label key is missing")
        except (lmdb.Error, ValueError) as error:
            raise MemSafeError(f"{folder} is not a readable PaddleOCR LMDB: {error}") from None
