"""Streams the lists in a JSON object, since a label file can be several times larger in memory than on disk."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ...errors import MemSafeError
from ...text import TextFile

__all__ = ["list_items"]

_BLOCK, _LARGEST_ITEM = 1 << 20, 64 << 20
_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder().raw_decode


def list_items(source: TextFile) -> Iterator[tuple[str, Any]]:
    """`(key, item)` for each item of each list at the top level of the file's object."""
    with source.open() as file:
        reader = _Reader(file, source)
        reader.expect("{")
        more = not reader.skip("}")
        while more:
            key = reader.value()
            reader.expect(":")
            if not reader.skip("["):
                reader.value()
            elif not reader.skip("]"):
                yield key, reader.value()
                while reader.expect(",]") == ",":
                    yield key, reader.value()
            more = reader.expect(",}") == ","


class _Reader:
    def __init__(self, file: IO[str], source: TextFile) -> None:
        self._file, self._path = file, source.path
        self._text, self._at, self._lines_dropped = "", 0, 0

    def skip(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def expect(self, marks: str) -> str:
        mark = self._peek()
        if not mark or mark not in marks:
            raise self._error(f"expected {' or '.join(marks)}" if mark else "the file ends early", self._at)
        self._at += 1
        return mark

    def value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if end + 32 < len(self._text) or not self._fill():  # a number may go on in the next block
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                at_end = error.pos + 32 > len(self._text) or error.msg.startswith("Unterminated")
                if len(self._text) - self._at > _LARGEST_ITEM:
                    raise self._error(f"one entry is over {_LARGEST_ITEM >> 20} MiB", self._at) from None
                if not at_end or not self._fill():
                    raise self._error(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise self._error("an entry nests too deeply or holds too long a number", self._at) from None

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _fill(self) -> bool:
        block = self._file.read(max(_BLOCK, len(self._text) - self._at))
        if block:
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _error(self, reason: str, position: int) -> MemSafeError:
        line = self._lines_dropped + self._text.count("\n", 0, position) + 1
        return MemSafeError(f"{self._path} line {line} is not valid JSON: {reason}")
