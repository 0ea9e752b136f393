"""The codes with which Windows ends a process that has crashed, and how logs spell them."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

__all__ = ["CTRL_C_STATUS", "Crash", "MemoryLink", "crash_of", "last_crash_in", "signed"]

CTRL_C_STATUS = 0xC000013A
"""The exit status of a process that Ctrl-C has ended."""
_RANGE = 1 << 32


def signed(status: int) -> int:
    """An exit status as `sys.exit` needs it. On Windows that would turn an unsigned code into -1."""
    return status - _RANGE if status >= _RANGE // 2 else status


class MemoryLink(Enum):
    """Whether a code means that memory ran out."""

    CERTAIN = auto()
    POSSIBLE = auto()
    NONE = auto()


class Crash(NamedTuple):
    code: int
    name: str
    meaning: str
    link: MemoryLink

    def __str__(self) -> str:
        return f"{self.hex} ({self.meaning})"

    @property
    def hex(self) -> str:
        return f"0x{self.code:08X}"

    @property
    def spellings(self) -> list[str]:
        """Python gives the code unsigned, cmd.exe and PowerShell signed, and Event Viewer in lower case."""
        as_numbers = [f"{self.code:X}", f"{self.code:x}", str(self.code), str(signed(self.code))]
        return [*as_numbers, self.name, f"Windows fatal exception: {self.meaning}"]


_CRASHES = (
    Crash(0xC0000005, "STATUS_ACCESS_VIOLATION", "access violation", MemoryLink.POSSIBLE),
    Crash(0xC0000409, "STATUS_STACK_BUFFER_OVERRUN", "a library aborted", MemoryLink.POSSIBLE),
    Crash(0xE06D7363, "EH_EXCEPTION_NUMBER", "an uncaught C++ exception", MemoryLink.POSSIBLE),
    Crash(0xC0000017, "STATUS_NO_MEMORY", "no memory", MemoryLink.CERTAIN),
    Crash(0xC000012D, "STATUS_COMMITMENT_LIMIT", "the commit limit was reached", MemoryLink.CERTAIN),
    Crash(0xC00001AD, "STATUS_FATAL_MEMORY_EXHAUSTION", "memory is exhausted", MemoryLink.CERTAIN),
    Crash(0xC000001D, "STATUS_ILLEGAL_INSTRUCTION", "illegal instruction", MemoryLink.NONE),
    Crash(0xC00000FD, "STATUS_STACK_OVERFLOW", "stack overflow", MemoryLink.NONE),
    Crash(0xC0000135, "STATUS_DLL_NOT_FOUND", "a DLL was not found", MemoryLink.NONE),
    Crash(0xC0000374, "STATUS_HEAP_CORRUPTION", "heap corruption", MemoryLink.NONE),
)
_BY_SPELLING = {spelling: crash for crash in _CRASHES for spelling in crash.spellings}
# Not inside a longer number or name, and not a size, as in "allocate 3221225477 bytes".
_SPELLED = re.compile(rf"(?<![\w./\\])(?:0[xX])?({'|'.join(map(re.escape, _BY_SPELLING))})(?!\w|\.\w| bytes| size)")


def crash_of(status: int) -> Crash | None:
    """The crash that an exit status stands for, signed or not."""
    return next((crash for crash in _CRASHES if crash.code == status % _RANGE), None)


def last_crash_in(text: str) -> tuple[Crash, int] | None:
    """The last code that `text` spells, and where that ends."""
    matches = list(_SPELLED.finditer(text))
    return (_BY_SPELLING[matches[-1][1]], matches[-1].end()) if matches else None
