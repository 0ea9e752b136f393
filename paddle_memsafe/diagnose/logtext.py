"""Skims a trainer's log of any size for the few passages that matter. Line breaks are not relied on: pasting loses them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from ..shortages import parse_shortage
from ..sizes import MIB
from ..text import guess_encoding, named_encoding

__all__ = ["LogDigest", "skim"]

_BLOCK = 1 << 20
_BEFORE = 24_000  # characters kept before a failure: Paddle puts a long C++ trace before its message
_AFTER = 6_000
_READ_IN_FULL = 8  # blocks; after those, one progress line a block is plenty for a trend
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|\ufffd)\[[0-9;?]{0,20}[A-Za-z]")
_KILLED = "已杀死"  # what a shell says in a Chinese locale
_SIGNS = {
    "shortage": (
        "llocate ",
        "ut of memory",
        "MemoryError",
        "BudgetError",
        "Errno 12]",
        "bad_alloc",
        "ALLOC_FAILED",
        "to alloc ",
        "1455]",
    ),
    "worker": ("killed by signal",),
    "bus": ("error encountered in", "</torch_"),
    "kernel": ("oom-kill", "oom_kill", "OOMKilled", "Out of memory: Kill"),
    "loader": ("Blocking queue is killed", "exit unexpectedly", "exited unexpectedly"),
    "traceback": ("Traceback (most",),
    "db": ("DBNet", "dbnet", "MakeBorderMap", "DBHead"),
}
_PROGRESS = re.compile(
    r"global_step: (?P<step>[0-9]{1,12})"
    r"|Epoch(?P<paddle>:)?(?:\(train\))? {1,8}\[(?P<epoch>[0-9]{1,6})\] ?\[ {0,12}(?P<within>[0-9]{1,9})/(?P<of>[0-9]{1,9})\]"
    r"|Iter(?:\(train\))? {1,8}\[ {0,12}(?P<iteration>[0-9]{1,12})/"
    r"|\bstep {1,8}(?P<plain>[0-9]{1,9})/[0-9]"
    r"|max_mem_reserved: (?P<reserved>[0-9]{1,9}) MB"
    r"|(?:max_mem_allocated| memory): (?P<used>[0-9]{1,9})"
    r"|(?P<evaluating>eval model:|Eval iter:|(?:Epoch|Iter)\((?:val|test)\)|Eval begin)"
)


@dataclass
class LogDigest:
    encoding: str | None = None
    """None if it could not be told. Only the ASCII in the log was read then."""
    passages: dict[str, str] = field(default_factory=dict)
    """The text around the last sign of each kind."""
    tail: str = ""
    step: int | None = None
    """The last training step that was logged."""
    evaluating: bool = False
    reserved: int | None = None
    memory: list[tuple[int, int]] = field(default_factory=list)
    """Training steps and the GPU bytes logged at them, since training last started."""


def skim(stream: IO[bytes], encoding: str | None = None) -> LogDigest:
    """Read a log once through. Unless `encoding` is given, the first megabyte decides it."""
    first = stream.read(_BLOCK)
    found = named_encoding(encoding) if encoding else guess_encoding([first])
    digest, unread = LogDigest(found.name if found else None), ""
    for count, block in enumerate(_blocks(first, stream, digest.encoding or "ascii")):
        text = digest.tail + block
        digest.tail = text[-(_BEFORE + _AFTER + 200) :]
        for kind, signs in _SIGNS.items():
            # A sign near the last block's end is met again, now with the text that follows it.
            start, stop = max(0, len(text) - len(block) - _AFTER - 100), len(text)
            while (at := max(text.rfind(sign, start, stop) for sign in signs)) >= 0:
                passage = text[max(0, at - _BEFORE) : at + _AFTER]
                if kind != "shortage" or parse_shortage(text[max(0, at - _AFTER) : at + _AFTER]):
                    digest.passages[kind] = passage
                    break
                stop = max(0, at - _AFTER + 200)
        text = unread + block
        cut = text.rfind("\n", max(0, len(text) - 2000)) + 1 or max(0, len(text) - 2000)
        _read_progress(digest, text[:cut] if count < _READ_IN_FULL else text[max(0, cut - 8000) : cut])
        unread = text[cut:]
    _read_progress(digest, unread)
    return digest


def _blocks(raw: bytes, stream: IO[bytes], encoding: str) -> Iterator[str]:
    """The text of `raw`, then of the rest of `stream`. What cannot be decoded becomes a placeholder."""
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    while raw:
        # The shell writes this word itself, so it may not be in the encoding of the trainer's lines.
        for spelling in ("utf-8", "gbk"):
            raw = raw.replace(_KILLED.encode(spelling), b"Killed")
        text = decoder.decode(raw).replace(_KILLED, "Killed")
        # NULs are what is left of UTF-16 that PowerShell appended to a file in another encoding.
        text = text.replace("\0", "")
        yield _COLOUR.sub("", text) if "\x1b" in text or "^[" in text or "[0m" in text else text
        raw = stream.read(_BLOCK)


def _read_progress(digest: LogDigest, text: str) -> None:
    for match in _PROGRESS.finditer(text):
        if match["evaluating"]:
            digest.evaluating = True
        elif match["reserved"]:
            digest.reserved = int(match["reserved"]) * MIB
        elif match["used"]:
            if digest.step is not None and not digest.evaluating:
                if digest.memory and digest.step < 0.5 * digest.memory[-1][0]:  # a new run, appended to the same file
                    digest.memory.clear()
                if not digest.memory or digest.step > digest.memory[-1][0]:
                    digest.memory.append((digest.step, int(match["used"]) * MIB))
        elif match["epoch"]:
            epochs_done = max(0, int(match["epoch"]) - (0 if match["paddle"] else 1))
            digest.step, digest.evaluating = epochs_done * int(match["of"]) + int(match["within"]), False
        elif not (match["plain"] and digest.evaluating):
            digest.step, digest.evaluating = int(match["step"] or match["iteration"] or match["plain"]), False
