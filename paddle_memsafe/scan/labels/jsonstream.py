"""Streams the lists in a JSON object, since a label file can be several times larger in memory than on disk.

This is not left to ijson, which was 2.2 times slower and rejects the NaN that the trainers' `json.load` accepts.
It also keeps the file's own text, so that `mend` can copy what it does not change.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ...errors import MemSafeError
from ...text import TextFile
from .sample import FileQuirk

__all__ = ["JsonItem", "json_items"]

_BLOCK = 1 << 20
_LARGEST_ITEM = 64 << 20
_LONGEST_NUMBER = 32
_SPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder().raw_decode


class JsonItem(NamedTuple):
    """An item of a top-level list. Joined in order, `before` and `text` give back the whole file."""

    key: str | None
    """The list's key. None for the text between and around the items, which is all in `before`."""
    value: Any
    before: str
    """The comma and white space that part this item from the one before. The first item has only white space."""
    text: str
    empty_list: str | None = None
    """Where `key` is None: the key of an empty list that ends this text."""


def json_items(file: TextFile, quirks: dict[FileQuirk, int | None]) -> Iterator[JsonItem]:
    """Raises MemSafeError, with the line, where the file is not one JSON object. A byte order mark goes to `quirks`."""
    try:
        with file.open() as stream:
            reader = _Reader(stream, file)
            if reader.skip("\ufeff"):
                reader.take()
                if file.encoding.name == "utf-8":
                    quirks.setdefault(FileQuirk.BYTE_ORDER_MARK, None)
            yield from _members(reader)
    except UnicodeError as error:
        raise file.decoding_error(error) from None


def _members(reader: _Reader) -> Iterator[JsonItem]:
    reader.expect("{")
    more_keys = not reader.skip("}")
    while more_keys:
        key = str(reader.value())
        reader.expect(":")
        if reader.skip("["):
            opening = reader.take()
            more_items = not reader.skip("]")
            yield JsonItem(None, None, opening, "", None if more_items else key)
            while more_items:
                reader.peek()
                before = reader.take()
                value = reader.value()
                yield JsonItem(key, value, before, reader.take())
                more_items = reader.expect(",]") == ","
        else:
            reader.value()
        more_keys = reader.expect(",}") == ","
    reader.expect_end()
    yield JsonItem(None, None, reader.take(), "")


class _Reader:
    """A window on the file, from the text last taken to some way past the position reached."""

    def __init__(self, stream: IO[str], file: TextFile) -> None:
        self._stream = stream
        self._path = file.path
        self._window = ""
        self._taken_to = 0
        self._position = 0
        self._lines_dropped = 0

    def take(self) -> str:
        """The text passed since the last call."""
        text, self._taken_to = self._window[self._taken_to : self._position], self._position
        return text

    def peek(self) -> str:
        """Pass white space, and return the next character; an empty string at the end."""
        while True:
            self._position = _SPACE.match(self._window, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._position += found
        return found

    def expect(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self._error(f"expected {' or '.join(marks)}" if mark else "the file ends early", self._position)
        self._position += 1
        return mark

    def expect_end(self) -> None:
        if self.peek():
            raise self._error("more text follows the end of the object", self._position)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._window, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LONGEST_NUMBER > len(self._window) or error.msg.startswith("Unterminated")
                if not is_cut or not self._read_more():
                    raise self._error(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise self._error("an entry nests too deeply or holds too long a number", self._position) from None
            else:
                # A number near the window's end may go on in the next block.
                if end + _LONGEST_NUMBER < len(self._window) or not self._read_more():
                    self._position = end
                    return value

    def _read_more(self) -> bool:
        held = len(self._window) - self._taken_to
        if held > _LARGEST_ITEM:
            raise self._error(f"one entry is over {_LARGEST_ITEM >> 20} MiB", self._position)
        block = self._stream.read(max(_BLOCK, held))
        if block:
            self._lines_dropped += self._window.count("\n", 0, self._taken_to)
            self._window = self._window[self._taken_to :] + block
            self._position -= self._taken_to
            self._taken_to = 0
        return bool(block)

    def _error(self, reason: str, position: int) -> MemSafeError:
        line = self._lines_dropped + self._window.count("\n", 0, position) + 1
        return MemSafeError(f"{self._path} line {line} is not valid JSON: {reason}")
