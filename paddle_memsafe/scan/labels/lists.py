"""Label files with a line for each image: PaddleOCR's, and VOC lists."""

from __future__ import annotations

import json
import os
import re
from xml.etree import ElementTree

from ...errors import MemSafeError
from ...text import TextFile
from .sample import Sample, Source, declared_size, polygon_of

__all__ = ["ocr_line", "voc_line"]

_LARGEST_XML = 16 << 20
_VOC_LINE = re.compile(r"(.{1,4096}?\.\w{2,5})\s+(.{1,4096}?\.xml)(?:\s|$)", re.I)


def ocr_line(source: Source, number: int, line: str) -> list[Sample]:
    """A path, a tab, and JSON or text. The path may be a JSON list of paths that share the label."""
    name, tab, label = line.partition(source.delimiter)
    if not tab:
        expected = "tab" if source.delimiter == "\t" else repr(source.delimiter)
        return [Sample(None, number, problem=f"there is no {expected} between the path and the label in {line!r:.60}")]
    sample = Sample(name, number)
    if source.format == "ocr-det":
        _read_boxes(sample, label.partition(source.delimiter)[0])
    if name.startswith("["):
        try:
            names = json.loads(name)
        except (ValueError, RecursionError):
            names = []
        if names and all(isinstance(other, str) for other in names):
            return [Sample(**{**vars(sample), "name": other}) for other in names]
    return [sample]


def _read_boxes(sample: Sample, label: str) -> None:
    try:
        boxes = json.loads(label)
        if not isinstance(boxes, list):
            raise TypeError
        sample.instances = len(boxes)
        polygons = [(polygon_of(box["points"]), box["transcription"]) for box in boxes]
        sample.polygons = [polygon for polygon, text in polygons if text not in ("*", "###")]
    except json.JSONDecodeError as error:
        sample.problem = f"the label is not valid JSON ({error.msg} at character {error.pos + 1})"
        sample.problem += "; a spreadsheet seems to have put quotes around it" if label.startswith('"') else ""
    except RecursionError:
        sample.problem = "the label nests too deeply"
    except KeyError as error:
        sample.problem = f"a box has no {error}"
    except ValueError as error:
        sample.problem = str(error)
    except TypeError:
        sample.problem = "the label is not a list of boxes with points and a transcription"


def voc_line(source: Source, number: int, line: str) -> list[Sample]:
    """An image's path and its XML file's."""
    match = _VOC_LINE.match(line.strip())
    if not match:
        return [Sample(None, number, problem=f"expected an image and an XML file, got {line!r:.60}")]
    sample = Sample(match[1], number)
    if " " in match[1] + match[2]:
        source.habits.setdefault("space in a path", number)
    path = os.path.join(source.images, match[2].replace("\\", "/"))
    try:
        with TextFile(path).open() as file:
            text = file.read(_LARGEST_XML)
        if "<!ENTITY" in text:
            raise ValueError("it defines XML entities")
        root = ElementTree.fromstring(text)
        sample.instances = len(root.findall("object"))
        sample.declared = declared_size(root.findtext("size/height"), root.findtext("size/width"))
    except (ValueError, ElementTree.ParseError) as error:
        sample.problem = str(error) if isinstance(error, MemSafeError) else f"{path}: {error}"
    return [sample]
