"""COCO's JSON, and MMOCR's two JSON forms for text detection."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ...errors import MemSafeError
from ...text import TextFile
from .jsonstream import list_items
from .sample import Polygon, Sample, Source, declared_size, polygon_of

__all__ = ["coco_samples", "mmocr_line", "mmocr_samples"]

_BAD_ENTRY = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"an entry has no {error}"
    return str(error) if type(error) is ValueError else "an entry is not laid out as the format requires"


def coco_samples(source: Source, file: TextFile) -> Iterator[Sample]:
    """Of each image's polygons only the widest is kept, so memory follows the number of images."""
    samples: dict[str, Sample] = {}
    reach: dict[str, float] = {}
    for key, entry in list_items(file):
        if key not in ("images", "annotations"):
            continue
        raw_id = entry.get("id" if key == "images" else "image_id") if isinstance(entry, dict) else None
        image_id = str(raw_id)
        sample = samples.get(image_id) or samples.setdefault(image_id, Sample(None, key=image_id, instances=0))
        try:
            if isinstance(raw_id, str) or (
                key == "annotations" and str in map(type, [entry.get("area"), *entry.get("bbox", ())])
            ):
                source.habits.setdefault("quoted numbers", 0)
            if key == "images":
                if sample.name is not None:
                    raise ValueError(f"two images have the id {image_id:.40}")
                sample.name = "" + entry["file_name"]
                sample.declared = declared_size(entry["height"], entry["width"])
                continue
            sample.instances = (sample.instances or 0) + 1
            for polygon in _coco_polygons(entry):
                extent = max(polygon.xs) + max(polygon.ys) - min(0, *polygon.xs) - min(0, *polygon.ys)
                if extent > reach.get(image_id, 0):
                    reach[image_id], sample.polygons = extent, [polygon]
        except _BAD_ENTRY as error:
            sample.problem = sample.problem or _reason(error)
    if not any(sample.name for sample in samples.values()):
        raise MemSafeError(f"{file.path} lists no images, so it is not a COCO label file")
    for sample in samples.values():
        if sample.name is None and not sample.problem:
            sample.problem = f"annotations name the image id {sample.key:.40}, which is not among the images"
        yield sample


def _coco_polygons(annotation: dict[str, Any]) -> list[Polygon]:
    box = [float(value) for value in annotation.get("bbox", ())]
    if len(box) not in (0, 4, 5) or not all(abs(value) < 1e30 for value in box):
        raise ValueError(f"the box {annotation['bbox']!r:.60} is not four finite numbers")
    parts = annotation.get("segmentation")
    return [polygon_of(part) for part in parts if part] if isinstance(parts, list) else []


def mmocr_samples(source: Source, file: TextFile) -> Iterator[Sample]:
    """MMOCR 1.x: one object with a `data_list`."""
    entries = (entry for key, entry in list_items(file) if key == "data_list")
    for index, entry in enumerate(entries):
        sample = Sample(None, key=index)
        try:
            sample.name, sample.instances = "" + entry["img_path"], len(entry["instances"])
            sample.declared = declared_size(entry.get("height"), entry.get("width"))
            sample.polygons = [polygon_of(one["polygon"]) for one in entry["instances"] if not one.get("ignore")]
        except _BAD_ENTRY as error:
            sample.problem = _reason(error)
        yield sample


def mmocr_line(source: Source, number: int, line: str) -> list[Sample]:
    """MMOCR 0.x: an object on each line."""
    sample = Sample(None, number)
    try:
        entry = json.loads(line)
        sample.name, sample.instances = "" + entry["file_name"], len(entry["annotations"])
        sample.declared = declared_size(entry.get("height"), entry.get("width"))
        sample.polygons = [p for one in entry["annotations"] if not one.get("iscrowd") for p in _coco_polygons(one)]
    except _BAD_ENTRY as error:
        sample.problem = _reason(error)
    return [sample]
