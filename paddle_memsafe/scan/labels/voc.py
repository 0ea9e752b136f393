"""Pascal VOC's XML files, read with the demands that PaddleDetection makes of them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from ...errors import MemSafeError
from .paths import is_access_error, is_url
from .sample import FileQuirk, Sample, Source, declared_size
from .text_lists import label_lines

__all__ = ["LIST_LINE", "read_xml", "voc_list_samples"]

LIST_LINE = re.compile(r"\s*(?:(\S.{0,4096}?\.\w{2,5})\s+(\S.{0,4096}?\.xml)(?=\s|$)|(\S+)\s+(\S+))", re.I)
"""An image's path and its XML file's. Paths may hold spaces only where their endings show where they stop."""
_LARGEST_XML = 16 << 20
_CHECK_IT_YOURSELF = "This XML file was not examined, so mend keeps its sample. Check the file yourself."


class _NotExamined(ValueError):
    """The file is beyond what is parsed here, and may be sound."""


def voc_list_samples(source: Source) -> Iterator[Sample]:
    """A text file with an image and an XML file on each line."""
    has_objects = False
    for number, text, _ in label_lines(source.text, source.quirks):
        match = LIST_LINE.match(text)
        if not match:
            yield Sample(None, number, problem=f"expected an image and an XML file, got {text!r:.60}")
            continue
        image, xml = filter(None, match.groups())
        if " " in image + xml:
            source.quirks.setdefault(FileQuirk.SPACE_IN_PATH, number)
        path = xml if is_url(xml) else source.paths.as_written(xml)
        if not os.path.exists(path) and (found := source.paths.search(xml)):
            path = found.path
        sample = Sample(image, number)
        read_xml(path, sample, source)
        has_objects = has_objects or sample.instances != 0
        yield sample
    if source.needs_boxes and not has_objects:
        raise MemSafeError(f"no XML file that {source.labels} lists has an object, so the trainer finds no sample")


def read_xml(path: str, sample: Sample, source: Source) -> str | None:
    """Fill in `sample` from an XML file. Returns the image's name, if the file gives one."""
    try:
        root = _parse(path)
        objects = root.findall("object")
        sample.instances = len(objects)
        if root.find("id") is not None:
            _number(root, "id", int)
        height, width = _number(root, "size/height"), _number(root, "size/width")
        sample.declared = declared_size(height, width)
        for element in objects:
            _check_object(element, height, width, sample, source)
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        sample.problem = f"{path}: {getattr(error, 'strerror', None) or error}"
        sample.advice = _CHECK_IT_YOURSELF if isinstance(error, _NotExamined) or is_access_error(error) else None
        return None
    return root.findtext("filename")


def _parse(path: str) -> ElementTree.Element:
    """XML declares its own encoding, and the trainer's parser goes by that."""
    if is_url(path):
        raise _NotExamined("it is a URL, which is never fetched")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a file")
    if os.path.getsize(path) > _LARGEST_XML:
        raise _NotExamined(f"it is over {_LARGEST_XML >> 20} MiB")
    data = Path(path).read_bytes()
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise _NotExamined("it defines XML entities")
    try:
        return ElementTree.fromstring(data)
    except (ValueError, LookupError):
        raise ValueError("it declares an encoding that Python's XML parser refuses; save it as UTF-8") from None
    except ElementTree.ParseError as error:
        hint = "" if data.isascii() else "; if it is not UTF-8, save it as UTF-8"
        raise ValueError(f"it is not valid XML: {error}{hint}") from None


def _check_object(element: ElementTree.Element, height: float, width: float, sample: Sample, source: Source) -> None:
    name = element.findtext("name")
    if name is None:
        raise ValueError("an object has no <name>")
    if element.find("difficult") is not None:
        _number(element, "difficult", int)
    left, top, right, bottom = (_number(element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
    # The trainer passes over a box with no area inside the image before it looks up the class.
    has_area = min(right, width - 1) > max(left, 0) and min(bottom, height - 1) > max(top, 0)
    if has_area and source.classes is not None and (name not in source.classes or not name):
        sample.problem = f"the class {name!r:.60} is not among those of label_list, {list(source.classes)!r:.200}"
        sample.advice = f"Add {name!r:.60} to the config's label_list file, or correct the name in the XML file."


def _number(parent: ElementTree.Element, path: str, convert: Callable[[str], float] = float) -> float:
    tags = "".join(f"<{tag}>" for tag in path.split("/"))
    text = parent.findtext(path)
    if text is None:
        raise ValueError(f"{tags} is missing")
    try:
        return convert(text)
    except ValueError:
        kind = "a whole number" if convert is int else "a number"
        raise ValueError(f"{tags} must hold {kind}, not {text!r:.40}") from None
