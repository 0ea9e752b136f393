"""MMOCR's two JSON forms for text detection."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .jsonstream import json_items
from .sample import BAD_ENTRY, Sample, Source, declared_size, polygon_of, reason_for
from .text_lists import label_lines

__all__ = ["mmocr_line_samples", "mmocr_samples"]


def mmocr_samples(source: Source) -> Iterator[Sample]:
    """MMOCR 1.x: one object with a `data_list`."""
    entries = (item.value for item in json_items(source.text, source.quirks) if item.key == "data_list")
    for index, entry in enumerate(entries):
        sample = Sample(None, key=index)
        try:
            _read_image(entry, "img_path", sample)
            sample.instances = len(entry["instances"])
            sample.polygons = [polygon_of(one["polygon"]) for one in entry["instances"] if not one.get("ignore")]
        except BAD_ENTRY as error:
            sample.problem = reason_for(error)
        yield sample


def mmocr_line_samples(source: Source) -> Iterator[Sample]:
    """MMOCR 0.x: an object on each line."""
    for number, text, _ in label_lines(source.text, source.quirks):
        sample = Sample(None, number)
        try:
            entry = json.loads(text)
            _read_image(entry, "file_name", sample)
            sample.instances = len(entry["annotations"])
            drawn = (one.get("segmentation") or [] for one in entry["annotations"] if not one.get("iscrowd"))
            sample.polygons = [polygon_of(part) for parts in drawn for part in parts if part]
        except BAD_ENTRY as error:
            sample.problem = reason_for(error)
        yield sample


def _read_image(entry: Any, path_key: str, sample: Sample) -> None:
    if not isinstance(entry[path_key], str):
        raise ValueError(f"its {path_key} is not text")
    sample.name = entry[path_key]
    if entry.get("height") is not None or entry.get("width") is not None:
        sample.declared = declared_size(entry.get("height"), entry.get("width"))
