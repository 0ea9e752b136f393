"""Turns the faults of one label file into findings, each with a fix that suits the file as a whole."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ...findings import Finding
from ...shell import own_shell
from ...terms import Code, Severity
from ..code_page import in_utf8_mode
from ..labels import FileQuirk, LabelFormat, OwnFormat, PolygonUse, Sample, Source
from ..labels.paths import Detour
from ..spec import Fix, ScanSpec, Split
from .files import Fault
from .memory import TooManyBoxes

__all__ = ["ID_QUIRKS", "SourceFindings", "mended_path"]

ID_QUIRKS = {FileQuirk.TEXT_IDS, FileQuirk.MISSING_ANNOTATION_IDS, FileQuirk.REPEATED_ANNOTATION_IDS}
"""Those that only `mend --renumber-ids` cures."""
_QUIRK_TEXTS = {
    FileQuirk.BYTE_ORDER_MARK: "has a byte order mark",
    FileQuirk.BLANK_LINE: "has a blank line",
    FileQuirk.CARRIAGE_RETURNS: "ends its lines with a carriage return alone",
    FileQuirk.SPACE_IN_PATH: "has a path with a space",
    FileQuirk.QUOTED_NUMBERS: "has numbers written as strings",
    FileQuirk.MISSING_FIELDS: "has annotations with no iscrowd or no area",
    FileQuirk.TEXT_IDS: "has image ids that are strings",
    FileQuirk.MISSING_ANNOTATION_IDS: "has annotations with no id",
    FileQuirk.REPEATED_ANNOTATION_IDS: "has annotations that share an id",
}
_SAVE_IT_PLAINLY = Fix("Save the file as UTF-8, with no byte order mark and no blank line.")
_CORRECT_IT = Fix("Correct what the message names. No sample here is sound, so leaving samples out cannot help.")


def mended_path(labels: str) -> str:
    stem, ending = os.path.splitext(labels)
    return f"{stem}.mended{ending}"


class _Details(Mapping[str, Any]):
    """A line number on top of details that many findings share. A data set can have a million findings."""

    __slots__ = ("_line", "_shared")

    def __init__(self, line: int | None, shared: Mapping[str, Any]) -> None:
        self._line = line
        self._shared = shared

    def __getitem__(self, key: str) -> Any:
        return self._line if key == "line" else self._shared[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["line", *self._shared])

    def __len__(self) -> int:
        return 1 + len(self._shared)


class SourceFindings:
    """The right `mend` command depends on all of the file, so faults wait here until it has been read."""

    def __init__(self, spec: ScanSpec, split: Split, source: Source) -> None:
        self._spec = spec
        self._split = split
        self._source = source
        self._waiting: list[tuple[Fault, str | None, int | None, str | None]] = []
        self._mend_fix = functools.lru_cache(maxsize=None)(self._make_mend_fix)
        self.sound_samples = 0
        self.found_as_written = 0

    def add(self, fault: Fault, sample: Sample, path: str | None) -> None:
        self._waiting.append((fault, path, sample.line, sample.label_file))

    def finish(self) -> Iterator[Finding]:
        self._add_quirks()
        self._add_detours()
        self._waiting.reverse()
        while self._waiting:
            fault, path, line, label_file = self._waiting.pop()
            text, shared = self._fix_for(fault, label_file or path)
            sample = path or label_file or self._source.labels
            yield Finding(fault.code, fault.severity, fault.message, text, sample, fault.bytes, _Details(line, shared))

    def _add_quirks(self) -> None:
        """Report the ways of saving that were read here without trouble, but that the trainer trips over."""
        for quirk, line in self._source.quirks.items():
            if effect := self._split.quirk_effects.get(quirk):
                what = _QUIRK_TEXTS.get(quirk) or self._describe_encoding()
                where = f" (line {line})" if line and line > 1 else ""
                message = f"{self._source.labels} {what}{where}. {effect.text}"
                fix = Fix("Rename those files, and correct their lines.") if quirk is FileQuirk.SPACE_IN_PATH else None
                if fix is None and isinstance(self._source.format, OwnFormat):
                    fix = _SAVE_IT_PLAINLY
                if quirk is FileQuirk.NOT_IN_CODE_PAGE and self._source.text.encoding.name == "utf-8":
                    fix = self._utf8_mode_fix()
                self.add(Fault(Code.BAD_LABEL, effect.severity, message, fix), Sample(None, line), None)

    def _utf8_mode_fix(self) -> Fix:
        if self._spec.trainer is None:
            return Fix("Set the environment variable PYTHONUTF8 to 1, here and for the trainer.")
        return Fix(in_utf8_mode(self._spec.command).line([], self._spec.is_protected))

    def _describe_encoding(self) -> str:
        encoding = self._source.text.encoding
        if encoding.sure or encoding.name == "utf-8":
            return f"is saved as {encoding.name}"
        return f"is not UTF-8, and seems to be {encoding.name} (--encoding overrides that guess)"

    def _add_detours(self) -> None:
        source, split = self._source, self._split
        for detour, (name, path) in source.paths.detours.items():
            if detour is Detour.FOREIGN_PREFIX:
                message = (
                    f"Paths in {source.labels} start with a prefix of another tool or machine, so the trainer does not "
                    f"find their images. For example, {name} is at {path}."
                )
                self.add(Fault(Code.MISSING_FILE, Severity.ERROR, message), Sample(None), None)
            elif detour is Detour.PARENT_FOLDER and split.images_option:
                message = (
                    f"Paths in {source.labels}, such as {name}, start one folder above the config's image folder, "
                    f"which should be {source.paths.parent}."
                )
                fix = self._spec.fix_with(split.images_option(source.paths.parent))
                if self.found_as_written:
                    fix = Fix("Make all of its paths start at the same folder.")
                self.add(Fault(Code.MISSING_FILE, Severity.ERROR, message, fix), Sample(None), None)
            elif effect := split.quirk_effects.get(detour):
                message = f"{source.labels} has paths with backslashes, such as {name}. {effect.text}"
                self.add(Fault(Code.BAD_LABEL, effect.severity, message), Sample(None), None)

    def _fix_for(self, fault: Fault, file: str | None) -> Fix:
        source = self._source
        if isinstance(fault.fix, TooManyBoxes) and source.format.is_one_file and self.sound_samples:
            return self._mend_fix(fault.fix.details["max_boxes"])
        if fault.fix:
            return fault.fix
        if isinstance(source.format, OwnFormat):
            return Fix(source.format.remedy)
        if source.format is LabelFormat.LMDB:
            return Fix("Build the LMDB again without this key.")
        if source.format.is_one_file:
            return self._mend_fix(None) if self.sound_samples else _CORRECT_IT
        command = own_shell().add_suffix(str(file), ".bad")
        return Fix(command, {"command": command})

    def _make_mend_fix(self, max_boxes: int | None) -> Fix:
        """The command that writes a sound copy of the labels, and the trainer's command that uses the copy."""
        source, labels = self._source, self._source.labels or ""
        words = ["paddle-memsafe", "mend", *_flag("--images", source.images or "."), *_flag("--labels", labels)]
        if max_boxes is not None:
            words += ["--max-boxes", str(max_boxes)]
        if source.delimiter != "\t":
            words += _flag("--delimiter", source.delimiter)
        if source.encoding or not source.text.encoding.sure:
            words += ["--encoding", source.text.encoding.name]
        if source.format is LabelFormat.COCO and source.polygons is not PolygonUse.UNKNOWN:
            words += ["--polygons", source.polygons.name.lower()]
        if ID_QUIRKS & source.quirks.keys():
            words.append("--renumber-ids")
        command = own_shell().line(words)
        if not self._split.labels_option:
            rename = ""
            if self._split.has_fixed_label_names:
                rename = f"\nThen put {mended_path(labels)} in the place of {labels}: {self._spec.trainer} reads no other name."
            return Fix(self._encoding_check() + command + rename, {"labels": labels, "command": command})
        train = self._spec.fix_with(self._split.labels_option(source, mended_path(os.path.abspath(labels))))
        if self._copy_needs_utf8_mode():
            line = in_utf8_mode(self._spec.command).line(train.details["options"], self._spec.is_protected)
            train = train._replace(text=line)
        text = self._encoding_check() + own_shell().one_after_another(command, train.text)
        return Fix(text, {"labels": labels, "command": command, **train.details})

    def _copy_needs_utf8_mode(self) -> bool:
        """`mend` writes UTF-8. Only in JSON that was in another encoding does it escape what is not ASCII."""
        file = self._source.text
        is_escaped = self._source.format is LabelFormat.COCO and file.encoding.name != "utf-8"
        return bool(self._source.code_page and not is_escaped and file.first_words())

    def _encoding_check(self) -> str:
        """What to check before a command whose `--encoding` is a guess, since `mend` takes that flag on trust."""
        file = self._source.text
        if file.encoding.sure:
            return ""
        return (
            f"The encoding is a guess. Read as {file.encoding.name}, the labels say {file.first_words()!r}. "
            "If that is garbled, change --encoding before you run this:\n"
        )


def _flag(name: str, value: str) -> list[str]:
    return [f"{name}={value}"] if value.startswith("-") else [name, value]
