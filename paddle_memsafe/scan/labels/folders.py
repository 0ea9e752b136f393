"""Folders with a label file for each image (VOC XML, ICDAR text, LabelMe JSON), and folders with no labels."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ...errors import MemSafeError
from ...text import TextFile
from ..headers import IMAGE_ENDINGS
from .paths import walk
from .sample import BAD_ENTRY, LabelFormat, Sample, Source, declared_size, polygon_of, reason_for
from .text_lists import label_lines
from .voc import read_xml

__all__ = ["folder_format", "image_samples", "label_folder_samples"]

_ICDAR_NUMBER = re.compile(r"\s*(-?[0-9]+(?:\.[0-9]*)?)\s*(?:,|(?<=\s)|$)")
_LARGEST_JSON = 256 << 20


def image_samples(source: Source) -> Iterator[Sample]:
    endings = (*IMAGE_ENDINGS, ".pdf") if source.has_pdfs else IMAGE_ENDINGS
    return (Sample(name) for name in _files(source.images, lambda name: name.endswith(endings)))


def folder_format(labels: str) -> LabelFormat:
    """The format of which the folder holds the most files."""
    counts = {kind: sum(1 for _ in _files(labels, is_label)) for kind, (is_label, _) in _KINDS.items()}
    most = max(counts, key=counts.__getitem__)
    if not counts[most]:
        raise MemSafeError(
            f"{labels} holds no VOC *.xml, ICDAR gt_*.txt or LabelMe *.json files; give the label file itself"
        )
    return most


def label_folder_samples(source: Source) -> Iterator[Sample]:
    """An image goes with the label file of its name, less the ending. Otherwise the name inside that file decides."""
    labels = source.labels or ""
    assert isinstance(source.format, LabelFormat)
    is_label, read = _KINDS[source.format]
    images: dict[str, str] = {}
    for image in image_samples(source):
        name = image.name or ""
        images[os.path.splitext(name)[0]] = name
        images.setdefault(_stem(name), name)
    for name in _files(labels, is_label):
        sample = Sample(None, label_file=os.path.join(labels, name))
        try:
            named_image = read(os.path.join(labels, name), sample, source)
        except MemSafeError as error:
            sample.problem, named_image = str(error), None
        except BAD_ENTRY as error:
            sample.problem, named_image = reason_for(error), None
        stem = _stem(name).removeprefix("gt_") if source.format is LabelFormat.ICDAR_FOLDER else _stem(name)
        keys = [os.path.join(os.path.dirname(name), stem), stem, _stem(named_image or stem)]
        sample.name = next((images[key] for key in keys if key in images), None)
        if sample.name:
            sample.data = None
        elif sample.data or not sample.problem:
            sample.name = named_image or f"{stem}.jpg"
        yield sample


def _files(top: str, wanted: Callable[[str], bool]) -> Iterator[str]:
    """Paths below `top` of the files whose lower-case names are `wanted`."""
    for folder, files in walk(top):
        prefix = "" if folder == top else os.path.relpath(folder, top) + os.sep
        yield from (prefix + name for name in files if wanted(name.lower()))


def _stem(path: str) -> str:
    return os.path.splitext(path.replace("\\", "/").rpartition("/")[2])[0]


def _read_icdar(path: str, sample: Sample, source: Source) -> None:
    """Each line holds four corners (ICDAR 2015 and later) or a rectangle (2013), and then the text."""
    polygons, count = [], 0
    for number, text, _ in label_lines(TextFile(path, source.encoding), {}):
        values: list[float] = []
        end = 0
        while len(values) < 8 and (match := _ICDAR_NUMBER.match(text, end)):
            values.append(float(match[1]))
            end = match.end()
        if len(values) not in (4, 5, 8):  # a fifth is a rectangle's text
            raise ValueError(f"line {number} does not start with four or eight coordinates: {text!r:.60}")
        if len(values) < 8:
            left, top, right, bottom = values[:4]
            values = [left, top, right, top, right, bottom, left, bottom]
        count += 1
        if not text.rstrip('" ').endswith("###"):
            polygons.append(polygon_of(values))
    sample.instances, sample.polygons = count, polygons


def _read_labelme(path: str, sample: Sample, source: Source) -> str | None:
    file = TextFile(path, source.encoding)
    if file.path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"it is over {_LARGEST_JSON >> 20} MiB, too large for LabelMe's labels of one image")
    try:
        with file.open() as stream:
            labels = json.loads(stream.read().removeprefix("\ufeff"))
    except UnicodeError as error:
        raise file.decoding_error(error) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    if not isinstance(labels, dict) or "shapes" not in labels:
        raise ValueError("it has no 'shapes', so it is not LabelMe's; give a COCO file itself to --labels")
    sample.instances = len(labels["shapes"])
    if labels.get("imageHeight") is not None:
        sample.declared = declared_size(labels["imageHeight"], labels.get("imageWidth"))
    polygons = (shape for shape in labels["shapes"] if (shape.get("shape_type") or "polygon") == "polygon")
    sample.polygons = [polygon_of(shape["points"]) for shape in polygons]
    with suppress(TypeError, ValueError):  # LabelMe can store the image in the file
        sample.data = base64.b64decode(labels.get("imageData") or "") or None
    return str(labels.get("imagePath") or "")


_KINDS: dict[LabelFormat, tuple[Callable[[str], bool], Callable[[str, Sample, Source], str | None]]] = {
    LabelFormat.VOC_FOLDER: (lambda name: name.endswith(".xml"), read_xml),
    LabelFormat.ICDAR_FOLDER: (lambda name: name.startswith("gt_") and name.endswith(".txt"), _read_icdar),
    LabelFormat.LABELME_FOLDER: (lambda name: name.endswith(".json"), _read_labelme),
}
