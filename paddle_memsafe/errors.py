"""The two errors this package raises, and the log it speaks through."""

from __future__ import annotations

import difflib
import importlib
import logging
import re
import sys
from collections.abc import Iterable
from types import ModuleType

__all__ = ["BudgetError", "MemSafeError", "did_you_mean", "first_mention", "log", "printable", "require", "warn_once"]


class MemSafeError(ValueError):
    """Bad input or a bad setting. The message is one line and names the cause."""


class BudgetError(MemoryError):
    """Work that cannot fit in memory. The message says what to change.

    `device` is `"gpu"` or `"cpu"`, `needed` the bytes that the work would take, and `budget` the bytes that it was
    allowed. Each is None where it is not known.
    """

    def __init__(
        self, *args: object, device: str | None = None, needed: int | None = None, budget: int | None = None
    ) -> None:
        super().__init__(*args)
        self.device = device
        self.needed = needed
        self.budget = budget


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file name or a label cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` at each line, since trainers and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        try:
            print(f"[memsafe] {level}{printable(record.getMessage())}", file=sys.stderr, flush=True)
        except (OSError, ValueError):  # a full disk or a closed pipe must not end the run
            return


log = logging.getLogger("paddle_memsafe")
log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False

_warned: set[str] = set()


def first_mention(key: str) -> bool:
    """Whether this is the first time that `key` comes up in this process."""
    first = key not in _warned
    _warned.add(key)
    return first


def warn_once(message: str, key: str | None = None) -> None:
    """Log a warning the first time that `key` (by default the message) is seen in this process."""
    if first_mention(key or message):
        log.warning(message)


def did_you_mean(word: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid word, or all of them."""
    words = list(valid)
    near = difflib.get_close_matches(str(word).lower(), words, n=1, cutoff=0.6)
    return f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(words)}"


def require(module: str, install: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(f"this needs the module '{module}': pip install {install}", name=module) from None
