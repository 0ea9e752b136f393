"""The account of how a mended copy differs from its original."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..labels import Sample, Source
from ..labels.paths import Detour

__all__ = ["Changes"]

_EXAMPLES = 3


@dataclass
class Changes:
    target: str
    encoding: str
    """In which the original was read. The copy is UTF-8."""
    left_out: dict[Any, str] = field(default_factory=dict)
    """Why each sample went: by line number and path in a list, or by its key in a JSON file."""
    doubtful: int = 0
    """How many samples stay in spite of a finding, because it does not show them to be bad."""
    first_doubt: str = ""
    cures: list[str] = field(default_factory=list)
    """Changes to the file as a whole."""
    edits: Counter[str] = field(default_factory=Counter)
    """How often each kind of change was made to an entry."""
    converted: list[str] = field(default_factory=list)
    """A few excerpts that show whether the encoding was the right one."""

    def leave_out(self, sample: Sample, reason: str) -> None:
        self.left_out[(sample.line, sample.name) if sample.line else sample.key] = reason

    def keep_in_doubt(self, reason: str) -> None:
        self.doubtful += 1
        self.first_doubt = self.first_doubt or reason

    def note_text(self, text: str) -> None:
        """Call with each line or entry that is copied."""
        if len(self.converted) < _EXAMPLES and self.encoding != "utf-8" and not text.isascii():
            first = next(index for index, character in enumerate(text) if not character.isascii())
            self.converted.append(" ".join(text[max(0, first - 30) : first + 50].split()))

    def corrected_path(self, name: str, source: Source) -> str:
        """`name` as the trainer needs it. A path that leads to its file as it is written stays as it is."""
        if not source.paths.detours or os.path.exists(source.paths.as_written(name)):
            return name
        found = source.paths.search(name)
        if found is None or found.name == name:
            return name
        if found.detour is Detour.FOREIGN_PREFIX:
            self.edits[f"removed the prefix {name[: len(name) - len(found.name)]} from a path"] += 1
        if "\\" in name[-len(found.name) :]:
            self.edits["replaced a path's backslashes with slashes"] += 1
        return found.name
