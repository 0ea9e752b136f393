"""Reads users' text files. One call of charset-normalizer decides a file's encoding, unless the user names it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import charset_normalizer

from .errors import MemSafeError

__all__ = ["Encoding", "TextFile", "guess_encoding", "named_encoding"]

_CODE_PAGES = ("cp1252", "cp1251", "cp1250")
"""One byte a character. Nearly any bytes are valid in each, so a guess among them is never sure."""
_WIDE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32")
"""Text in these holds zero bytes."""
_CANDIDATES = ["utf_8", *_WIDE, "gb18030", "big5", "cp932", "cp949", *_CODE_PAGES]
"""Where several fit about as well, the earlier one is taken."""
# "Chaos" is charset-normalizer's measure of how garbled a reading looks. Labels are full of symbols and fragments, so
# its default limit of 0.2, which suits prose, would reject sound files.
_MAX_CHAOS = 2.5
_PLAIN_CHAOS = 0.2
_CLOSE_CHAOS = 0.08
_FEWEST_CHARACTERS = 5
_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 64 << 10
_LONG_ASCII = re.compile(rb"[\t\n\r -~]{32,}")
_CONTEXT_BYTES = 12


@dataclass(frozen=True)
class Encoding:
    name: str
    """As Python's `codecs` spells it."""
    sure: bool = True
    """False for a guess that is good enough to read by, but not to rewrite a file by."""
    rivals: tuple[str, ...] = ()
    """Other encodings that fit the file about as well."""


def named_encoding(name: str) -> Encoding:
    """The encoding that `--encoding` names."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise MemSafeError(f"{name!r} is not a text encoding; examples are utf-8, gbk and cp1252") from None
    return Encoding(codecs.lookup(name).name)


def guess_encoding(blocks: Iterable[bytes]) -> Encoding | None:
    """The encoding of the file that starts with these blocks. None if it is not text."""
    sample = _sample(blocks)
    candidates = _CANDIDATES if b"\0" in sample else [name for name in _CANDIDATES if name not in _WIDE]
    matches = charset_normalizer.from_bytes(
        sample, threshold=_MAX_CHAOS, cp_isolation=candidates, preemptive_behaviour=False
    )
    best = matches.best()
    if best is None:
        return None
    if best.encoding.startswith("utf"):
        return Encoding(codecs.lookup(best.encoding).name)

    enough_text = sum(not character.isascii() for character in str(best)) >= _FEWEST_CHARACTERS
    clearly_gbk = best.encoding == "gb18030" and all(best < other for other in matches if other is not best)
    if any(match.encoding == "utf_8" for match in matches):
        # Short GBK words are often valid UTF-8 too. The trainers read UTF-8, so only flawless Chinese outranks it.
        return Encoding("gb18030" if clearly_gbk and enough_text and best.chaos == 0 else "utf-8")
    # One match stands for all the encodings that give the same text.
    close = [
        min(match.could_be_from_charset, key=_CANDIDATES.index)
        for match in matches
        if match.chaos < best.chaos + _CLOSE_CHAOS
    ]
    first, *rivals = (codecs.lookup(name).name for name in sorted(close, key=_CANDIDATES.index))
    stands_out = (clearly_gbk or not rivals) and first not in _CODE_PAGES and best.chaos < _PLAIN_CHAOS
    return Encoding(first, enough_text and stands_out, tuple(rivals))


def _sample(blocks: Iterable[bytes]) -> bytes:
    """The first 64 KiB of a file's text that is not ASCII, with a little context.

    A label file may hold gigabytes, with its only Chinese word near the end. Bytes are left out in fours, so that
    UTF-16 and UTF-32 stay aligned.
    """

    def shortened(text: bytes) -> bytes:
        return text[:_CONTEXT_BYTES] + text[_CONTEXT_BYTES:][-_CONTEXT_BYTES - len(text) % 4 :]

    sample = b""
    for block in blocks:
        is_ascii = block.isascii() and b"\0" not in block
        sample += shortened(block) if is_ascii else _LONG_ASCII.sub(lambda match: shortened(match[0]), block)
        if len(sample) > _SAMPLE_BYTES:
            # Stop between two characters: in these encodings, none goes on after a byte below "0".
            ends = (end for end in range(_SAMPLE_BYTES, 0, -4) if sample[end - 1] < ord("0"))
            return sample[: next(ends, _SAMPLE_BYTES)]
    return sample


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

    def decoding_error(self, error: UnicodeError) -> MemSafeError:
        """What to raise in place of such an error."""
        bad = getattr(error, "object", b"")[getattr(error, "start", 0) :][:24]
        return MemSafeError(
            f"{self.path} is not {self.encoding.name} text throughout (at the bytes {bad!r}). "
            "Name its encoding with --encoding; if files in two encodings were joined, convert each before joining"
        )
