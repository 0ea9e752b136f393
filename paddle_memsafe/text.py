"""Reads users' text files. One call of chardet decides a file's encoding, unless the user names it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

import chardet

from .errors import MemSafeError

__all__ = ["Encoding", "TextFile", "guess_encoding", "named_encoding"]

_BLOCK_BYTES = 1 << 20
_EXCERPT_BYTES = 16 << 10
_CONFIDENT = 0.5
"""In 4,800 short label files, chardet 7.8 gave no wrong answer a confidence above 0.35."""
_IS_CHARDET_5 = chardet.__version__.startswith("5.")  # the last release for Python 3.9
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")  # not those that a terminal's output holds
_BINARY_SHARE = 0.01
# After its first byte, a character of GBK, Big5 or Shift-JIS may go on with a digit, or a byte from "@" upwards.
_WORD = re.compile(rb"[A-Za-z]{0,8}[\x80-\xff][0-9@-\xff]*")
_WORD_TO_SHOW = re.compile(r'[A-Za-z]{0,8}[^\x00-\x7f][^\t\r\n"]{0,16}')
_SUPERSETS = {
    "ascii": "utf-8",
    "gb2312": "gb18030",
    "euc_kr": "cp949",
    "shift_jis": "cp932",
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
}
"""chardet may name a narrow encoding that fits the excerpt, but not the rest of the file."""


@dataclass(frozen=True)
class Encoding:
    name: str
    """As Python's `codecs` spells it."""
    sure: bool = True
    """False for a guess that is good enough to read by, but not to rewrite a file by."""


def named_encoding(name: str) -> Encoding:
    """The encoding that `--encoding` names."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise MemSafeError(f"{name!r} is not a text encoding; examples are utf-8, gbk and cp1252") from None
    return Encoding(codecs.lookup(name).name)


def guess_encoding(blocks: Iterable[bytes]) -> Encoding | None:
    """The encoding of the file that starts with these blocks. None if it is not text."""
    excerpt = _excerpt(iter(blocks))
    if _IS_CHARDET_5:
        # It takes UTF-8 of fewer than six characters for Latin-1, and is 99% confident of wrong code pages.
        found = chardet.detect(excerpt * 6 if len(excerpt) < 100 else excerpt)
        confident = excerpt.isspace() or (found["encoding"] or "").lower().startswith("utf")
        if not confident and len(_CONTROL.findall(excerpt)) > _BINARY_SHARE * len(excerpt):
            return None  # it names a code page for a binary file too
    else:
        found = chardet.detect(excerpt, encoding_era=chardet.EncodingEra.MODERN_WEB)
        confident = found["confidence"] >= _CONFIDENT
    try:
        name = codecs.lookup(found["encoding"] or "none").name
    except LookupError:  # chardet 5 also names a few encodings that Python lacks
        return None
    return Encoding(_SUPERSETS.get(name, name), confident)


def _excerpt(blocks: Iterator[bytes]) -> bytes:
    """What chardet is shown: the file's first words that are not ASCII, wherever they stand.

    Labels are nearly all paths and numbers. Those drown the evidence, and may fill a gigabyte before the first word.
    """
    first = next(blocks, b"")
    if b"\0" in first[:_EXCERPT_BYTES]:  # no byte can be left out of UTF-16, or of a binary file
        return first[:_EXCERPT_BYTES]
    words: list[bytes] = []
    size, goes_on = 0, b""
    for block in chain([first], blocks):
        text, goes_on = goes_on + block, b""
        for match in () if text.isascii() else _WORD.finditer(text):
            if match.end() == len(text) and len(match[0]) < _EXCERPT_BYTES:
                goes_on = match[0]
                break
            words.append(match[0])
            size += len(match[0])
            if size >= _EXCERPT_BYTES:
                return _joined(words)
    return _joined([*words, goes_on])


def _joined(words: list[bytes]) -> bytes:
    """Each word once, since repeating a word proves nothing more. The first space keeps one from passing for a mark."""
    return (b" " + b" ".join(dict.fromkeys(words)))[:_EXCERPT_BYTES]


class TextFile:
    """A user's text file, and its encoding. `remedy` ends the error for a file whose encoding cannot be told."""

    def __init__(self, path: str | Path, encoding: str | None = None, remedy: str = "") -> None:
        self.path = Path(path)
        try:
            if self.path.exists() and not self.path.is_file():
                raise MemSafeError(f"{path} is not a file")
            with self.path.open("rb") as file:
                blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
                found = named_encoding(encoding) if encoding else guess_encoding(blocks)
        except MemSafeError:
            raise
        except (OSError, ValueError) as error:
            raise MemSafeError(f"{path}: {getattr(error, 'strerror', error)}") from None
        if found is None:
            remedy = remedy or "if it is text, name its encoding, as in --encoding cp1252"
            raise MemSafeError(f"{path} is a binary file, or text in an encoding that cannot be told; {remedy}")
        # Plain UTF-8 leaves a byte order mark in the text, where the readers see it and report it.
        self.encoding = Encoding("utf-8") if found.name == "utf-8-sig" else found

    def open(self, newline: str = "") -> IO[str]:
        """The text, with its line endings as they are. Reading raises UnicodeError where the encoding does not hold."""
        return self.path.open(encoding=self.encoding.name, newline=newline)

    def reads_the_same_in(self, other: str) -> bool:
        """Whether a program that opens the file in another encoding gets the same text."""
        try:
            with self.open() as meant, self.path.open(encoding=other, newline="") as read:
                while block := meant.read(_BLOCK_BYTES):
                    if block != read.read(_BLOCK_BYTES):
                        return False
                return not read.read(1)
        except UnicodeError:
            return False

    def first_words(self) -> str:
        """The start of the text that is not ASCII, from which a person can tell whether the encoding is right."""
        with self.path.open(encoding=self.encoding.name, errors="replace") as stream:
            for block in iter(lambda: stream.read(_BLOCK_BYTES), ""):
                if not block.isascii() and (match := _WORD_TO_SHOW.search(block)):
                    return match[0]
        return ""

    def decoding_error(self, error: UnicodeError) -> MemSafeError:
        """What to raise in place of such an error."""
        bad = getattr(error, "object", b"")[getattr(error, "start", 0) :][:24]
        return MemSafeError(
            f"{self.path} is not {self.encoding.name} text throughout (at the bytes {bad!r}). "
            "Name its encoding with --encoding; if files in two encodings were joined, convert each before joining"
        )
