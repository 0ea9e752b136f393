"""Text as people save it: UTF-8 with or without a byte order mark, UTF-16, GBK, and any line ending."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import MemSafeError

__all__ = ["LONGEST_LINE", "TextFile", "sniff_encoding"]

LONGEST_LINE = 16 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def sniff_encoding(head: bytes, name: object) -> str:
    """The encoding that a file's first bytes announce, else `utf-8`. A binary file is refused."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for encoding, high, low in (("utf-16-le", head[1::2], head[0::2]), ("utf-16-be", head[0::2], head[1::2])):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 50:
            return encoding
    if len(re.findall(rb"[\x00-\x06\x0e-\x1a]", head)) > len(head) / 50:
        raise MemSafeError(f"{name} is a binary file, not text")
    return "utf-8"


class TextFile:
    """A user's text file. Reading it notes the `habits` that some readers trip over."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.habits: dict[str, int] = {}
        """The first line that shows each of `BOM`, `UTF-16`, `GBK`, `blank line` and `CR`."""
        try:
            if self.path.exists() and not self.path.is_file():
                raise MemSafeError(f"{path} is not a file")
            with self.path.open("rb") as file:
                self._encoding = sniff_encoding(file.read(4096), path)
        except MemSafeError:
            raise
        except (OSError, ValueError) as error:
            raise MemSafeError(f"{path}: {getattr(error, 'strerror', error)}") from None
        if self._encoding != "utf-8":
            self.habits["BOM" if self._encoding == "utf-8-sig" else "UTF-16"] = 1

    def open(self) -> IO[str]:
        """The whole file in one encoding, for JSON and YAML."""
        encoding = self._encoding
        if encoding == "utf-8" and not self._decodes("utf-8"):
            if not self._decodes("gb18030"):
                raise MemSafeError(f"{self.path} is not UTF-8, UTF-16 or GBK text; save it as UTF-8")
            encoding, self.habits["GBK"] = "gb18030", 1
        return self.path.open(encoding=encoding, errors="replace")

    def lines(self) -> Iterator[tuple[int, str | MemSafeError]]:
        """Numbered lines that are not blank, or why one cannot be read. Each line is decoded on its own."""
        errors = "surrogateescape" if self._encoding.startswith("utf-8") else "replace"
        with self.path.open(encoding=self._encoding, errors=errors, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise MemSafeError(
                        f"{self.path} line {number} is over {LONGEST_LINE >> 20} million characters long"
                    )
                if line.endswith("\r"):
                    self.habits.setdefault("CR", number)
                if line.isspace():
                    self.habits.setdefault("blank line", number)
                else:
                    yield number, line.rstrip("\r\n") if line.isascii() else self._decoded(line.rstrip("\r\n"), number)

    def _decoded(self, line: str, number: int) -> str | MemSafeError:
        if line.startswith("\ufeff"):  # where files were joined
            self.habits.setdefault("BOM", number)
            line = line[1:]
        if not _UNDECODED.search(line):
            return line
        try:
            line = line.encode("utf-8", "surrogateescape").decode("gb18030")
        except UnicodeError:
            return MemSafeError("it is not UTF-8, UTF-16 or GBK text")
        self.habits.setdefault("GBK", number)
        return line

    def _decodes(self, encoding: str) -> bool:
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            with self.path.open("rb") as file:
                while block := file.read(1 << 20):
                    decoder.decode(block)
        except UnicodeError:
            return False
        return True
