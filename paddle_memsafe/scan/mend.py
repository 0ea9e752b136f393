"""Writes a copy of a label file that the trainer can read, without the samples that the scanner objects to."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import IO, Any

from ..errors import MemSafeError
from ..findings import Finding
from ..text import TextFile
from .files import FileChecks, far_outside, mended_path
from .labels import Source, detect_format, read_samples
from .plan import Plan, Split

__all__ = ["mend"]


def mend(images: str, labels: str, max_boxes: int | None = None, delimiter: str = "\t") -> tuple[str, dict[Any, str]]:
    """Returns the copy's path, and why each sample was left out. Neither the labels nor an earlier copy is overwritten."""
    source = Source(detect_format(images, labels) if delimiter == "\t" else "ocr-rec", images, labels, delimiter)
    if source.format == "lmdb":
        raise MemSafeError(f"{labels} is an LMDB, which cannot be mended")
    target = mended_path(labels)
    if os.path.lexists(target):
        raise MemSafeError(f"{target} already exists; remove it first")
    dropped = _objections(source, max_boxes)
    try:
        with open(target, "x", encoding="utf-8", errors="backslashreplace", newline="\n") as out:
            try:
                (_copy_json if source.format in ("coco", "mmocr") else _copy_lines)(source, dropped, out)
            except BaseException:
                os.unlink(target)
                raise
    except OSError as error:
        raise MemSafeError(f"cannot write {target}: {error.strerror}") from None
    return target, dropped


def _objections(source: Source, max_boxes: int | None) -> dict[Any, str]:
    found: list[Finding] = []
    files, dropped, kept = FileChecks(Plan(None, "", []), Split("", [source]), source, found), {}, 0
    for sample in read_samples(source):
        path, header = files.check(sample)
        reasons = [finding.code for finding in found]
        found.clear()
        if header and any(far_outside(polygon, header[:2]) for polygon in sample.polygons):
            reasons.append("polygon-too-large")
        if header and header.height * header.width >= 10**9:
            reasons.append("input-too-large")
        if max_boxes is not None and (sample.instances or 0) > max_boxes:
            reasons.append("dense-ground-truth")
        if source.format == "voc" and " " in (sample.name or ""):
            reasons.append("a space in its path")
        if reasons:
            dropped[sample.line or sample.key] = f"{path or files.place(sample)}: {', '.join(reasons)}"
        kept += not reasons
    if not kept:
        raise MemSafeError(f"no sample of {source.labels} is sound; is {source.images} the right folder?")
    return dropped


def _copy_lines(source: Source, dropped: dict[Any, str], out: IO[str]) -> None:
    for number, line in TextFile(source.labels or "").lines():
        if isinstance(line, str) and number not in dropped:
            name, delimiter, rest = line.partition(source.delimiter)
            if "backslash" in source.habits and not name.startswith(("[", "{")):
                name, rest = name.replace("\\", "/"), rest.replace("\\", "/") if source.format == "voc" else rest
            print(name + delimiter + rest, file=out)


def _copy_json(source: Source, dropped: dict[Any, str], out: IO[str]) -> None:
    with TextFile(source.labels or "").open() as file:
        try:
            data = json.load(file)
        except ValueError as error:
            raise MemSafeError(f"{source.labels} is not valid JSON: {error}") from None
    if source.format == "mmocr":
        data["data_list"] = [entry for index, entry in enumerate(data["data_list"]) if index not in dropped]
    for key, id_key in (("images", "id"), ("annotations", "image_id"), ("categories", None)):
        if isinstance(data.get(key), list):
            entries = (entry for entry in data[key] if isinstance(entry, dict))
            data[key] = [_tidied(entry) for entry in entries if not id_key or str(entry.get(id_key)) not in dropped]
    json.dump(data, out)


def _tidied(entry: dict[str, Any]) -> dict[str, Any]:
    numeric = ("id", "image_id", "category_id", "width", "height", "area", "bbox", "iscrowd", "segmentation")
    entry = {key: _numbers(value) if key in numeric else value for key, value in entry.items()}
    return (
        {**entry, "file_name": entry["file_name"].replace("\\", "/")}
        if isinstance(entry.get("file_name"), str)
        else entry
    )


def _numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value
