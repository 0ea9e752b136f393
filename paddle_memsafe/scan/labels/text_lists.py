"""Splits a label file into lines, as the trainers do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import MemSafeError
from ...text import TextFile
from .sample import FileQuirk

__all__ = ["Line", "label_lines"]

_LONGEST_LINE = 16 << 20
_BYTE_ORDER_MARK = "\ufeff"


class Line(NamedTuple):
    number: int
    text: str
    ending: str
    """As in the file, except that a carriage return alone is given as a line feed."""


def label_lines(file: TextFile, quirks: dict[FileQuirk, int | None]) -> Iterator[Line]:
    """The lines that are not blank. What is odd about the file is added to `quirks`."""
    try:
        with file.open() as stream:
            start = stream.read(_LONGEST_LINE >> 4)
        # In a file that has line feeds, a carriage return inside a line is part of the label.
        newline = "\r" if "\r" in start and "\n" not in start else "\n"
        if newline == "\r":
            quirks.setdefault(FileQuirk.CARRIAGE_RETURNS, None)
        with file.open(newline) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    limit = _LONGEST_LINE >> 20
                    raise MemSafeError(f"{file.path} line {number} is over {limit} million characters long")
                if line[0] == _BYTE_ORDER_MARK:  # on a later line, where files were joined
                    if file.encoding.name == "utf-8":
                        quirks.setdefault(FileQuirk.BYTE_ORDER_MARK, number)
                    line = line[1:]
                if not line or line.isspace():
                    quirks.setdefault(FileQuirk.BLANK_LINE, number)
                    continue
                text = line.rstrip("\r\n")
                ending = line[len(text) :]
                yield Line(number, text, "\n" if ending == newline else ending)
    except UnicodeError as error:
        raise file.decoding_error(error) from None
