"""Tells label formats apart, and reads any of them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator

from ...errors import MemSafeError
from .coco import coco_samples
from .folders import folder_format, image_samples, label_folder_samples
from .jsonstream import json_items
from .mmocr import mmocr_line_samples, mmocr_samples
from .ppocr import lmdb_folders, lmdb_samples, ocr_samples
from .pubtab import pubtab_samples
from .sample import FileQuirk, LabelFormat, OwnFormat, Sample, Source
from .text_lists import label_lines
from .voc import voc_list_samples

__all__ = ["detect_format", "read_samples"]

_READERS: dict[LabelFormat, Callable[[Source], Iterator[Sample]]] = {
    LabelFormat.NONE: image_samples,
    LabelFormat.COCO: coco_samples,
    LabelFormat.VOC_LIST: voc_list_samples,
    LabelFormat.OCR_DETECTION: ocr_samples,
    LabelFormat.OCR_RECOGNITION: ocr_samples,
    LabelFormat.PUBTAB: pubtab_samples,
    LabelFormat.LMDB: lmdb_samples,
    LabelFormat.MMOCR: mmocr_samples,
    LabelFormat.MMOCR_LINES: mmocr_line_samples,
    LabelFormat.VOC_FOLDER: label_folder_samples,
    LabelFormat.ICDAR_FOLDER: label_folder_samples,
    LabelFormat.LABELME_FOLDER: label_folder_samples,
}
# The first character does not decide, since a list may start with a path such as <1>.jpg or {3F2A}.jpg.
_XML_START = re.compile(r"<\?xml\s|<!--|<!DOCTYPE\s|<[\w:.-]+(\s[^<>]*)?>\s*(<|$)")
_JSON_START = re.compile(r"""\{([\s"'}]|$)""")
_MMOCR_LINE = re.compile(r'\{[^{\[]*"file_name"|\{\s*"annotations"[^\n]*\}\r?\n\{')
_PUBTAB_KEY = re.compile(r'\{[^{\[]*"html"\s*:\s*\{')
_LINES_LOOKED_AT = 200


def read_samples(source: Source) -> Iterator[Sample]:
    """Raises MemSafeError if the labels as a whole cannot be read. A bad entry is a sample with a `problem`."""
    kind = source.format
    is_text = kind.is_text if isinstance(kind, OwnFormat) else kind.is_one_file
    if source.code_page:
        if not source.text.reads_the_same_in(source.code_page):
            source.quirks[FileQuirk.NOT_IN_CODE_PAGE] = None
    elif is_text and source.text.encoding.name != "utf-8":
        source.quirks[FileQuirk.NOT_UTF8] = None
    return kind.read(source) if isinstance(kind, OwnFormat) else _READERS[kind](source)


def detect_format(source: Source) -> LabelFormat:
    """The format of labels that no config describes."""
    location = source.labels or source.images
    if os.path.isdir(location):
        if next(lmdb_folders(location, deepest=2), None):
            return LabelFormat.LMDB
        return folder_format(location) if source.labels else LabelFormat.NONE
    try:
        with source.text.open() as stream:
            start = stream.read(4096).lstrip("\ufeff \t\r\n")
    except UnicodeError as error:
        raise source.text.decoding_error(error) from None
    if _XML_START.match(start):
        raise MemSafeError(f"{location} is one image's XML file; give --labels the folder that holds them all")
    if _PUBTAB_KEY.match(start):
        return LabelFormat.PUBTAB
    if _JSON_START.match(start):
        return LabelFormat.MMOCR_LINES if _MMOCR_LINE.match(start) else _json_format(source)
    return _list_format(source)


def _json_format(source: Source) -> LabelFormat:
    for item in json_items(source.text, {}):
        if item.key in ("images", "annotations"):
            return LabelFormat.COCO
        if item.key == "data_list":
            return LabelFormat.MMOCR
    raise MemSafeError(
        f"{source.labels} is JSON with no 'images' (COCO) or 'data_list' (MMOCR); "
        "for LabelMe's files, give --labels the folder that holds them"
    )


def _list_format(source: Source) -> LabelFormat:
    """Each of the first lines votes, so that a few bad ones do not decide."""
    lines = [line.text for line in itertools.islice(label_lines(source.text, {}), _LINES_LOOKED_AT)]
    boxes = re.compile(re.escape(source.delimiter) + r'"?\[\s*(\{|\]\s*$)')
    votes = dict.fromkeys([LabelFormat.VOC_LIST, LabelFormat.OCR_DETECTION, LabelFormat.OCR_RECOGNITION], 0)
    for line in lines:
        if re.search(r"\s\S.*\.xml\s*$", line[-512:], re.I):
            votes[LabelFormat.VOC_LIST] += 1
        elif boxes.search(line[:8192]):
            votes[LabelFormat.OCR_DETECTION] += 1
        elif source.delimiter in line:
            votes[LabelFormat.OCR_RECOGNITION] += 1
    best = max(votes, key=votes.__getitem__)
    if not votes[best]:
        delimiter = "tab" if source.delimiter == "\t" else repr(source.delimiter)
        reason = f"its lines have no {delimiter} between the path and the label" if lines else "it holds no text"
        if os.path.basename(source.labels or "").startswith("gt_"):
            reason += "; for ICDAR's files, give --labels the folder that holds them"
        raise MemSafeError(f"cannot tell the format of {source.labels}: it is not JSON or a VOC list, and {reason}")
    return best
