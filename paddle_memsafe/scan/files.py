"""Checks that a sample's files and labels are sound, and that the trainer can read them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import MemSafeError
from ..findings import Finding
from .headers import Header, header_of_bytes, header_of_file
from .labels import Polygon, Sample, Source
from .plan import Plan, Split, option

__all__ = ["FileChecks", "far_outside", "mended_path"]

_URL = re.compile(r"[a-z][a-z0-9+.-]{1,15}://", re.I)
_STOPS, _SKIPS = "stops with an error", "replaces each such sample with another"
_OCR_TRIPS = {
    "BOM": ("starts with a byte order mark", _SKIPS),
    "UTF-16": ("is saved as UTF-16", "reads none of it"),
    "GBK": ("is saved as GBK", _SKIPS),
    "blank line": ("has a blank line", _SKIPS),
    "CR": ("ends lines with a lone carriage return", "reads none of it"),
    "backslash": ("has paths with backslashes", _SKIPS),
}
_DETECTION_TRIPS = {habit: (what, _STOPS) for habit, (what, _) in _OCR_TRIPS.items() if habit != "CR"} | {
    "backslash": ("has paths with backslashes", "skips those images"),
    "space in a path": ("has a path with a space", "skips those images"),
    "quoted numbers": ("has ids, boxes or areas written as strings", _STOPS),
}
_TRIPS = {"coco": _DETECTION_TRIPS, "voc": _DETECTION_TRIPS, "ocr-det": _OCR_TRIPS, "ocr-rec": _OCR_TRIPS}


def far_outside(polygon: Polygon, size: Sequence[int]) -> bool:
    """More than the image's longer side beyond an edge."""
    xs, ys = polygon
    margin = max(size)
    return max(xs) > size[1] + margin or max(ys) > size[0] + margin or min(min(xs), min(ys)) < -margin


class _Details(Mapping[str, Any]):
    """A line number over details that many findings share. A data set can have a million findings."""

    __slots__ = ("_line", "_shared")

    def __init__(self, line: int | None, shared: Mapping[str, Any]) -> None:
        self._line, self._shared = line, shared

    def __getitem__(self, key: str) -> Any:
        return self._line if key == "line" else self._shared[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["line", *self._shared])

    def __len__(self) -> int:
        return 1 + len(self._shared)


class FileChecks:
    """For one label file. Findings go to `found`."""

    def __init__(self, plan: Plan, split: Split, source: Source, found: list[Finding]) -> None:
        self._plan, self._split, self._source, self._found = plan, split, source, found
        self._root = os.path.join(source.images, "") if source.images else ""
        # PPOCRLabel's paths start with the images' own folder.
        self._parent = os.path.dirname(os.path.abspath(source.images))
        self._mend = self.mend_fix()

    def add(
        self, code: str, severity: str, message: str, sample: Sample, path: str | None, size: int | None = None,
        fix: tuple[str, Mapping[str, Any]] | None = None,
    ) -> None:  # fmt: skip
        text, shared = fix or self._mend or self._remove_fix(path or "")
        details = _Details(sample.line, shared)
        self._found.append(Finding(code, severity, message, text, path or self._source.labels, size, details))

    def place(self, sample: Sample) -> str:
        return f"{self._source.labels or self._source.images}" + (f" line {sample.line}" if sample.line else "")

    def check(self, sample: Sample) -> tuple[str | None, Header | None]:
        """The image's path and header, as far as they can be had."""
        path = self._path(sample)
        if sample.problem:
            self.add("bad-label", "error", f"{self.place(sample)}: {sample.problem}.", sample, path)
        elif sample.instances == 0 and self._source.format == "ocr-det":
            message = f"{self.place(sample)} has no boxes, so PaddleOCR silently uses another sample in its place."
            self.add("bad-label", "warning", message, sample, path)
        if path is None or (self._source.format == "lmdb" and sample.data is None):
            return path, None
        if "://" in path and _URL.match(path):
            message = "This is a URL. It was not fetched, so its size is unknown; only PaddleOCR 3.7 reads URLs."
            self.add("missing-file", "warning", message, sample, path)
            return path, None
        try:
            path, header = self._header(sample, path)
        except FileNotFoundError:
            message = "There is no such file. The trainer goes on without it, which skews the metric in evaluation."
            self.add("missing-file", "error", message, sample, path)
            return path, None
        except MemSafeError as error:
            self.add("unreadable-image", "error", f"The image cannot be read: {error}.", sample, path)
            return path, None
        if header.truncated:
            message = "The file is cut off. The trainer decodes what is there, or fails on it."
            self.add("truncated-image", "warning", message, sample, path)
        if sample.declared and sample.declared != header[:2]:
            turned = " after its EXIF rotation" if header.rotated else ""
            message = (
                f"The labels say {sample.declared[1]}x{sample.declared[0]}, but the file is "
                f"{header.width}x{header.height}{turned}, so its boxes and masks may not line up with it."
            )
            self.add("size-mismatch", "warning", message, sample, path)
        return path, header

    def finish(self) -> None:
        """Report the ways of saving that were read here without trouble, but that the trainer trips over."""
        trainer = "PaddleOCR" if self._source.format.startswith("ocr") else "PaddleDetection"
        for habit, line in self._source.habits.items():
            if habit in (trips := _TRIPS.get(self._source.format, {})):
                what, effect = trips[habit]
                fatal = self._plan.trainer and effect in (_STOPS, "reads none of it")
                message = f"{self._source.labels} {what}{f' (line {line})' if line > 1 else ''}. {trainer} {effect}."
                self.add("bad-label", "error" if fatal else "warning", message, Sample(None, line or None), None)
        if "parent" in self._source.habits and self._split.images_key:
            fix = self._plan.with_options(option(self._split.images_key, self._parent))
            message = f"The paths in {self._source.labels} start one folder above data_dir, as PPOCRLabel writes them."
            self.add("missing-file", "error", message, Sample(None), None, fix=fix)

    def mend_fix(self, *flags: str) -> tuple[str, dict[str, Any]] | None:
        """The command that writes a sound copy of the labels, and the option that makes the trainer use it."""
        source, split = self._source, self._split
        if not source.labels or source.format == "lmdb":
            return None
        words = ["paddle-memsafe", "mend", "--images", source.images or ".", "--labels", source.labels, *flags]
        words += [] if source.delimiter == "\t" else ["--delimiter", source.delimiter]
        details: dict[str, Any] = {"labels": source.labels, "command": shlex.join(words)}
        if not split.labels_key:
            return details["command"], details
        copy = mended_path(os.path.abspath(source.labels))
        files = [copy if other is source else other.labels for other in split.sources]
        train, options = self._plan.with_options(
            option(split.labels_key, files if "list" in split.labels_key else copy)
        )
        return f"{details['command']} && {train}", details | options

    def _remove_fix(self, path: str) -> tuple[str, dict[str, Any]]:
        if self._source.format == "lmdb":
            return "Build the LMDB again without this key.", {}
        command = shlex.join(["mv", "-n", "--", path, f"{path}.bad"])
        return command, {"command": command}

    def _path(self, sample: Sample) -> str | None:
        name = sample.name
        if name is None or self._source.format == "lmdb" or ("://" in name and _URL.match(name)):
            return name
        return name if os.path.isabs(name) else self._root + name

    def _header(self, sample: Sample, path: str) -> tuple[str, Header]:
        if sample.data is not None:
            return path, header_of_bytes(sample.data)
        try:
            return path, header_of_file(path)
        except FileNotFoundError:
            name = (sample.name or "").replace("\\", "/")
        for habit, root in (("backslash", self._root), ("parent", self._parent)):
            other = os.path.join(root, name)
            if other != path and os.path.exists(other):
                self._source.habits.setdefault(habit, sample.line or 0)
                return other, header_of_file(other)
        raise FileNotFoundError(path)


def mended_path(labels: str) -> str:
    stem, ending = os.path.splitext(labels)
    return f"{stem}.mended{ending}"
