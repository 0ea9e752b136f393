"""Copies a label file that has a line for each image."""

from __future__ import annotations

import json
from typing import IO

from ..labels import LabelFormat, Source
from ..labels.ppocr import paths_in
from ..labels.text_lists import label_lines
from ..labels.voc import LIST_LINE
from .changes import Changes

__all__ = ["copy_lines"]


def copy_lines(source: Source, changes: Changes, out: IO[str]) -> None:
    faulty_lines = {number for number, _ in changes.left_out}
    for number, text, ending in label_lines(source.text, {}):
        line: str | None = text
        if number in faulty_lines or source.paths.detours:
            if source.format in (LabelFormat.OCR_DETECTION, LabelFormat.OCR_RECOGNITION):
                line = _ocr_line(number, text, source, changes)
            elif number in faulty_lines:
                line = None
            elif source.format is LabelFormat.VOC_LIST:
                line = _voc_line(text, source, changes)
            else:
                line = _json_line(text, source, changes)
        if line is not None:
            changes.note_text(line)
            out.write(line + ending)


def _ocr_line(number: int, text: str, source: Source, changes: Changes) -> str | None:
    """Of several paths that share a label, only the bad ones go."""
    column, delimiter, label = text.partition(source.delimiter)
    paths = paths_in(column)
    kept = [changes.corrected_path(path, source) for path in paths if (number, path) not in changes.left_out]
    if not kept or not delimiter:
        return None
    if kept != paths:
        # With no spaces, since the delimiter may be one.
        column = kept[0] if paths == [column] else json.dumps(kept, ensure_ascii=False, separators=(",", ":"))
    return column + delimiter + label


def _voc_line(text: str, source: Source, changes: Changes) -> str:
    match = LIST_LINE.match(text)
    assert match
    for group in range(len(match.groups()), 0, -1):  # from the right, so that the spans to the left stay true
        if match[group]:
            text = text[: match.start(group)] + changes.corrected_path(match[group], source) + text[match.end(group) :]
    return text


def _json_line(text: str, source: Source, changes: Changes) -> str:
    entry = json.loads(text)
    key = "filename" if source.format is LabelFormat.PUBTAB else "file_name"
    name = changes.corrected_path(entry[key], source)
    return text if name == entry[key] else json.dumps({**entry, key: name}, ensure_ascii=False)
