"""Copies a COCO or MMOCR file an entry at a time. An entry that needs no change keeps its very text."""

from __future__ import annotations

import itertools
import json
import re
from contextlib import suppress
from typing import IO, Any

from ..labels import FileQuirk, LabelFormat, PolygonUse, Source
from ..labels.coco import id_in
from ..labels.jsonstream import JsonItem, json_items
from .changes import Changes

__all__ = ["copy_json"]

_LEAVE_OUT = object()
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def copy_json(source: Source, changes: Changes, renumber_ids: bool, out: IO[str]) -> None:
    is_coco = source.format is LabelFormat.COCO
    editor = _CocoEditor(source, changes, renumber_ids) if is_coco else _MmocrEditor(source, changes)
    list_is_empty = True
    for item in json_items(source.text, {}):
        entry = editor.edited(item) if item.key else item.value
        if entry is _LEAVE_OUT:
            continue
        text = item.text if entry is item.value else json.dumps(entry, ensure_ascii=item.text.isascii())
        before = item.before.replace(",", "") if item.key and list_is_empty else item.before
        list_is_empty = item.key is None
        changes.note_text(text)
        # The trainers decode JSON by the locale. Escapes keep a GBK file working on the Windows that it came from.
        out.write(before + text if changes.encoding == "utf-8" else _escaped(before + text))


def _escaped(text: str) -> str:
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)


class _MmocrEditor:
    def __init__(self, source: Source, changes: Changes) -> None:
        self._source = source
        self._changes = changes
        self._indices = itertools.count()

    def edited(self, item: JsonItem) -> Any:
        if item.key != "data_list":
            return item.value
        if next(self._indices) in self._changes.left_out:
            return _LEAVE_OUT
        name = self._changes.corrected_path(item.value["img_path"], self._source)
        return item.value if name == item.value["img_path"] else {**item.value, "img_path": name}


class _CocoEditor:
    def __init__(self, source: Source, changes: Changes, renumber_ids: bool) -> None:
        self._source = source
        self._changes = changes
        quirks = source.quirks.keys() if renumber_ids else set()
        self._image_ids = self._new_image_ids() if FileQuirk.TEXT_IDS in quirks else {}
        renumbers_annotations = quirks & {FileQuirk.MISSING_ANNOTATION_IDS, FileQuirk.REPEATED_ANNOTATION_IDS}
        self._annotation_ids = itertools.count(1) if renumbers_annotations else None

    def edited(self, item: JsonItem) -> Any:
        """The entry itself if nothing changes; else a new one, or `_LEAVE_OUT`."""
        if item.key not in ("images", "annotations"):
            return item.value
        entry, id_key = item.value, "id" if item.key == "images" else "image_id"
        if id_in(entry, id_key) in self._changes.left_out:
            return _LEAVE_OUT
        updates = self._image_updates(entry) if item.key == "images" else self._annotation_updates(entry)
        if self._image_ids:
            updates[id_key] = self._image_ids[entry[id_key]]
            if item.key == "images":
                self._changes.edits["gave an image a whole number as its id"] += 1
        return {**entry, **updates} if updates else entry

    def _new_image_ids(self) -> dict[Any, int]:
        """Ids such as "7" become the number that they spell, if all do and no two then collide. Otherwise 1, 2, 3..."""
        items = json_items(self._source.text, {})
        ids = dict.fromkeys(id_in(item.value, "id") for item in items if item.key == "images")
        with suppress(TypeError, ValueError, OverflowError):
            spelled = {old: int(old) for old in ids}
            if all(str(new) == str(old) for old, new in spelled.items()) and len(set(spelled.values())) == len(ids):
                return spelled
        return {old: new for new, old in enumerate(ids, 1)}

    def _image_updates(self, entry: dict[str, Any]) -> dict[str, Any]:
        name = self._changes.corrected_path(entry["file_name"], self._source)
        return {} if name == entry["file_name"] else {"file_name": name}

    def _annotation_updates(self, entry: dict[str, Any]) -> dict[str, Any]:
        updates, edits = {}, self._changes.edits
        if FileQuirk.QUOTED_NUMBERS in self._source.quirks:
            polygons = ("segmentation",) if self._source.polygons is not PolygonUse.IGNORED else ()
            for key in entry.keys() & {"bbox", "area", "iscrowd", *polygons}:
                if (value := _unquoted(entry[key])) != entry[key]:
                    updates[key] = value
                    edits[f"wrote an annotation's {key} as numbers, not strings"] += 1
        if "iscrowd" not in entry:
            updates["iscrowd"] = 0
            edits["added iscrowd: 0 to an annotation"] += 1
        if "area" not in entry:
            with suppress(KeyError, TypeError, ValueError):  # an annotation with no usable box needs none
                _, _, width, height = map(float, entry["bbox"])
                updates["area"] = width * height
                edits["added its box's area to an annotation"] += 1
        if self._annotation_ids:
            updates["id"] = next(self._annotation_ids)
            edits["gave an annotation a new id"] += 1
        return updates


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, str):
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
    return value
