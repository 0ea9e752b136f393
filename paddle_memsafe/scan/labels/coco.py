"""COCO's JSON, read with the demands that pycocotools and PaddleDetection make of it.

Ids are matched as they match them, by Python's equality: `1.0` is the image `1`, and `"1"` is not.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...errors import MemSafeError
from .jsonstream import json_items
from .sample import BAD_ENTRY, FileQuirk, Polygon, PolygonUse, Sample, Source, declared_size, polygon_of, reason_for

__all__ = ["coco_samples", "id_in"]

_SMALLEST_SIDE = 1e-5


def id_in(entry: Any, key: str) -> Any:
    """An entry's id; None if it has none that could match another."""
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, (int, str)) or (isinstance(value, float) and not math.isnan(value)) else None


def coco_samples(source: Source) -> Iterator[Sample]:
    """A sample for each image id. Only the widest polygon of each is kept, so memory follows the number of images."""
    index = _Index(source)
    readers = {"images": index.add_image, "annotations": index.add_annotation, "categories": index.add_category}
    lists_seen = set()
    for item in json_items(source.text, source.quirks):
        if item.key in readers:
            readers[item.key](item.value)
        lists_seen.add(item.key or item.empty_list)
    if not any(sample.name for sample in index.samples.values()):
        raise MemSafeError(f"{source.labels} lists no images, so it is not a COCO label file")
    if "categories" in lists_seen:
        index.check_categories()
    elif source.polygons is not PolygonUse.UNKNOWN:  # a config says that PaddleDetection reads this file
        raise MemSafeError(f"{source.labels} has no 'categories', which the trainer requires")
    for sample in index.samples.values():
        if sample.name is None and sample.key is not None and sample.key not in index.unindexable:
            sample.problem = f"annotations name the image id {sample.key!r:.40}, which is not among the images"
            sample.tolerated = True
        yield sample
    sound = [sample for sample in index.samples.values() if sample.name and (sample.tolerated or not sample.problem)]
    if source.needs_boxes and "annotations" in lists_seen and sound and not any(sample.instances for sample in sound):
        raise MemSafeError(f"no sound image of {source.labels} has a usable box, so the trainer finds no sample")


class _Index:
    """Gathers the entries of the three lists, which may come in any order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.samples: dict[Any, Sample] = {}
        """By image id. Entries with no usable id share the sample under None."""
        self.unindexable: set[Any] = set()
        """Image ids with an entry that stops pycocotools, whether the image exists or not."""
        self._widest: dict[Any, float] = {}
        self._annotation_ids: set[Any] = set()
        self._categories: set[Any] = set()
        self._users_of_category: dict[Any, list[Sample]] = defaultdict(list)

    def add_category(self, entry: Any) -> None:
        if id_in(entry, "id") is None or "name" not in entry:
            raise MemSafeError(f"{self._source.labels}: the category {entry!r:.80} lacks an id or a name")
        self._categories.add(entry["id"])

    def check_categories(self) -> None:
        for category in self._users_of_category.keys() - self._categories:
            for sample in self._users_of_category[category]:
                self._reject(sample, f"a box has the category_id {category!r:.40}, which is not among the categories")

    def add_image(self, entry: Any) -> None:
        sample = self._sample(id_in(entry, "id"))
        try:
            if sample.key is None:
                raise ValueError(f"the image {entry!r:.80} has no id")
            if isinstance(sample.key, str):
                self._note(FileQuirk.TEXT_IDS)
            if not isinstance(entry["file_name"], str):
                raise ValueError(f"the file_name {entry['file_name']!r:.40} is not text")
            if sample.name not in (None, entry["file_name"]):
                raise ValueError(f"two images have the id {sample.key!r:.40}, and the trainer keeps only the last")
            sample.name = entry["file_name"]
            sample.declared = declared_size(entry["height"], entry["width"])
        except BAD_ENTRY as error:
            self.unindexable.add(sample.key)
            self._reject(sample, reason_for(error))

    def add_annotation(self, entry: Any) -> None:
        sample = self._sample(id_in(entry, "image_id"))
        if sample.key is None or isinstance(entry.get("category_id", []), (list, dict)):
            self.unindexable.add(sample.key)
            self._reject(sample, f"the annotation {entry!r:.80} lacks an image_id or a category_id")
            return
        self._check_annotation_id(id_in(entry, "id"))
        try:
            if not self._is_loaded(entry, sample):
                return
            sample.instances = (sample.instances or 0) + 1
            users = self._users_of_category[entry["category_id"]]
            if not users or users[-1] is not sample:
                users.append(sample)
            for polygon in self._polygons(entry):
                extent = max(polygon.xs) + max(polygon.ys) - min(0, *polygon.xs) - min(0, *polygon.ys)
                if extent > self._widest.get(sample.key, 0):
                    self._widest[sample.key], sample.polygons = extent, [polygon]
        except BAD_ENTRY as error:
            self._reject(sample, reason_for(error))

    def _check_annotation_id(self, annotation_id: Any) -> None:
        if annotation_id is None:
            self._note(FileQuirk.MISSING_ANNOTATION_IDS)
        elif annotation_id in self._annotation_ids:
            self._note(FileQuirk.REPEATED_ANNOTATION_IDS)
        self._annotation_ids.add(annotation_id)

    def _is_loaded(self, entry: dict[str, Any], sample: Sample) -> bool:
        """Whether the trainer makes a box of this annotation. It passes over crowds and boxes with no area."""
        if "iscrowd" not in entry:
            self._note(FileQuirk.MISSING_FIELDS)
        is_crowd = entry.get("iscrowd", 0) is None or self._number(entry.get("iscrowd", 0))
        if (is_crowd and not self._source.loads_crowds) or entry.get("ignore") or entry.get("bbox", []) == []:
            return False
        if not isinstance(entry["bbox"], list):
            raise ValueError(f"the box {entry['bbox']!r:.60} is not four numbers")
        box = [self._number(value) for value in entry["bbox"]]
        if not any(box):
            return False
        if len(box) != 4:
            raise ValueError(f"the box {entry['bbox']!r:.60} is not four numbers")
        if "area" not in entry:
            self._note(FileQuirk.MISSING_FIELDS)
        if not all(map(math.isfinite, box)) and not sample.problem:
            sample.problem, sample.tolerated = f"the box {entry['bbox']!r:.60} holds NaN or infinity", True
        return self._number(entry.get("area", 1)) > 0 and box[2] > _SMALLEST_SIDE and box[3] > _SMALLEST_SIDE

    def _number(self, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise ValueError(f"{value!r:.40} stands where a number must") from None
        if isinstance(value, str):
            self._note(FileQuirk.QUOTED_NUMBERS)
        return number

    def _polygons(self, entry: dict[str, Any]) -> list[Polygon]:
        use, parts = self._source.polygons, entry.get("segmentation")
        if use is PolygonUse.IGNORED or isinstance(parts, dict) or float(entry.get("iscrowd") or 0):
            return []
        if use is PolygonUse.UNKNOWN:
            with suppress(*BAD_ENTRY):
                return [polygon_of(part) for part in parts or ()]
            return []
        if not parts or not isinstance(parts, list) or not isinstance(parts[0], list):
            raise ValueError(f"this model reads polygons, but a segmentation is {parts!r:.60}, not a list of them")
        if any(isinstance(value, str) for part in parts for value in part[:1]):
            self._note(FileQuirk.QUOTED_NUMBERS)
        return [polygon_of(part) for part in parts]

    def _sample(self, image_id: Any) -> Sample:
        if image_id not in self.samples:
            self.samples[image_id] = Sample(None, key=image_id, instances=0)
        return self.samples[image_id]

    def _reject(self, sample: Sample, problem: str) -> None:
        if not sample.problem or sample.tolerated:
            sample.problem, sample.tolerated = problem, False

    def _note(self, quirk: FileQuirk) -> None:
        self._source.quirks.setdefault(quirk, None)
