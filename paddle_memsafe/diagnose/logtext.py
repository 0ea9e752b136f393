"""Skims a trainer's log of any size for the few passages that matter. Line breaks are not relied on: pasting loses them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, NamedTuple

from ..text import Encoding, guess_encoding, named_encoding
from .kills import MEMORY_LIMITS
from .logged_errors import logged_shortage_places
from .programs import KNOWN
from .progress import Progress

__all__ = ["Failure", "LogDigest", "skim"]

_BLOCK = 1 << 20
_BEFORE = 24_000  # characters kept before a failure: Paddle puts a long C++ trace before its message
_AFTER = 6_000
_READ_IN_FULL = 8  # blocks; after those, one progress line a block is plenty for a trend
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|#033|\ufffd)\[[0-9;?]{0,20}[A-Za-z]")
_RECORD = re.compile(r"\[memsafe\] recording to ([^\r\n]{0,1000}?run-[0-9a-f-]{22}\.rank[0-9]{1,6}\.jsonl)")
# In a traceback that is a string of JSON. Before other letters, the backslash may be of a Windows path.
_ESCAPED_BREAK = re.compile(r'\\n(?=[\s"\\A-Z-])')
_KILLED = "已杀死"  # what a shell says in a Chinese locale
_SHORTAGE_SIGNS = (
    "llocate ",
    "ut of memory",
    "MemoryError",
    "BudgetError",
    "Errno 12]",
    "bad_alloc",
    "bad allocation",
    "ALLOC_FAILED",
    "error(100100)",
    "to alloc ",
    "1455]",
    "OutOfMemory",
    "OUT_OF_MEMORY",
    "desired GPU memory",
    "enough GPU memory",
    "enough available GPU",
    "amount of GPU memory",
    "cache blocks",
    "available KV cache",
    "stored in KV cache",
    "cache memory: -",
    "requested bytes",
    "max size of memory",
    "ALLOCATION_FAILED",
    ": 207001",
    "memory not enough",
    "XPU memory is not",
    "NO_ENOUGH_WORKSPACE",
    "8007000E",
    "increase --mem-fraction",
    "blocks cannot be less",
    "Insufficient memory",
    "paging file is too",
    "页面文件太小",
    "OpenBLAS error",
    "ResourceExhaustedError",
    "failure 2:",
)
_SIGNS = {
    "worker": ("killed by signal",),
    "bus": ("error encountered in", "</torch_", "when create shared memory"),
    "exit": ("ode -9", "ode: -9", "ode  : -9", "ode 137", "ode: 137", "ode:    137", "was sent SIGKILL"),
    "limit": tuple(MEMORY_LIMITS),
    "stall": ("bvar is busy",),
    "kernel": ("oom-kill", "oom_kill", "OOMKilled", "ut of memory: Kill"),
    "loader": ("Blocking queue is killed", "exit unexpectedly", "exited unexpectedly"),
    "traceback": ("Traceback (most", "Error: "),
    "library": ("CUDNN_STATUS_INTERNAL_ERROR", "_STATUS_NOT_INITIALIZED"),
    "onednn": ("could not create a primitive\n", "could not create a primitive\r", "could not execute a primitive"),
    "record": ("] recording to ",),
    **{known.usual_kill.model: known.usual_kill.signs for known in KNOWN if known.usual_kill},
}


class Failure(NamedTuple):
    """The text on either side of where an out-of-memory message starts, and how far the run had come by then."""

    before: str
    after: str
    progress: Progress


@dataclass
class LogDigest:
    encoding: Encoding | None = None
    """None if it could not be told. Only the ASCII in the log was read then."""
    passages: dict[str, str] = field(default_factory=dict)
    """The text around the last sign of each kind."""
    tail: str = ""
    progress: Progress = field(default_factory=Progress)
    """At the end of the log."""
    failure: Failure | None = None
    """The last failed allocation."""

    @property
    def record_path(self) -> str | None:
        """The file in which the toolkit recorded the last run of this log."""
        paths = _RECORD.findall(self.passages.get("record", ""))
        return paths[-1] if paths else None


def skim(stream: IO[bytes], encoding: str | None = None) -> LogDigest:
    """Read a log once through. Unless `encoding` is given, the first megabyte that is not all ASCII decides it."""
    log, digest, unread = _LogText(stream, encoding), LogDigest(), 0
    # The end of each block is left unread until the next, so that a message is met with the text that follows it.
    for count, block in enumerate(chain(log.blocks(), [None])):
        text = digest.tail + (block or "")
        start = len(digest.tail) - unread
        stop = len(text) if block is None else max(start, _line_start(text, len(text) - _AFTER))
        digest.tail, unread = text[-(_BEFORE + 2 * _AFTER) :], len(text) - stop
        for kind, signs in _SIGNS.items():
            if (at := _last_sign(text, signs, start, stop)) >= 0:
                digest.passages[kind] = text[max(0, at - _BEFORE) : at + _AFTER]
        most = _BLOCK * 2 if count < _READ_IN_FULL else 8000
        if (at := _last_shortage(text, start, stop)) >= 0:
            digest.progress.read(text[max(start, at - most) : at])
            digest.failure = Failure(text[max(0, at - _BEFORE) : at], text[at : at + _AFTER], digest.progress.copy())
            start = at
        digest.progress.read(text[max(start, stop - most) : stop])
    digest.encoding = log.encoding
    return digest


def _line_start(text: str, near: int) -> int:
    near = max(0, near)
    return text.rfind("\n", max(0, near - 2000), near) + 1 or near


def _last_sign(text: str, signs: Sequence[str], start: int, stop: int) -> int:
    """Where the last sign starts, between `start` and `stop`, or -1."""
    return max(text.rfind(sign, start, stop + len(sign) - 1) for sign in signs) if start < stop else -1


def _last_shortage(text: str, start: int, stop: int) -> int:
    """Where the last out-of-memory message starts, between `start` and `stop`, or -1. Signs are quicker to find."""
    end = stop + 200  # a message may start a little before its sign
    places = {sign: _last_sign(text, [sign], start, end) for sign in _SHORTAGE_SIGNS}
    while (at := max(places.values())) >= 0:
        end = max(start, at - _AFTER)
        starts = [end + place for place in logged_shortage_places(text[end : at + _AFTER]) if end + place < stop]
        if starts:
            return max(starts)
        end = end + 200 if end > start else start
        # Only the signs that were passed are looked for again, so no sign's search covers the same text twice.
        places.update({sign: _last_sign(text, [sign], start, end) for sign, place in places.items() if place >= end})
    return -1


class _LogText:
    """Decodes a stream that can be read only once. What cannot be decoded becomes a placeholder."""

    def __init__(self, stream: IO[bytes], encoding: str | None) -> None:
        self._stream = stream
        self._is_decided = bool(encoding)
        self._use(named_encoding(encoding or "ascii"))

    def _use(self, encoding: Encoding | None) -> None:
        self.encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding.name if encoding else "ascii")("replace")

    def blocks(self) -> Iterator[str]:
        for count, raw in enumerate(iter(lambda: self._stream.read(_BLOCK), b"")):
            # The shell writes this word itself, so it may not be in the encoding of the trainer's lines.
            for spelling in ("utf-8", "gbk"):
                raw = raw.replace(_KILLED.encode(spelling), b"Killed")
            # At the start, NULs mean UTF-16 or a binary file. After ASCII, they are what is left of UTF-16 that
            # PowerShell appended, or of a crash.
            if not self._is_decided and (not raw.isascii() or (count == 0 and b"\0" in raw)):
                self._use(guess_encoding([raw.replace(b"\0", b"") if count else raw]))
                self._is_decided = True
            text = self._decoder.decode(raw).replace(_KILLED, "Killed").replace("\0", "")
            text = text.replace("\N{NO-BREAK SPACE}", " ")  # in a log that was copied from a web page or a chat
            if 'File \\"' in text:
                text = _ESCAPED_BREAK.sub("\n", text).replace('\\"', '"')
            yield _COLOUR.sub("", text) if "\x1b" in text or "^[" in text or "[0m" in text else text
