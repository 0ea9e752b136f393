"""The package's log. Every line goes to standard error and starts with `[memsafe]`."""

from __future__ import annotations

import logging
import re
import sys
from typing import TextIO

from .masking import masked

__all__ = ["Notices", "is_on_screen", "log", "printable", "warn_once"]


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file name or a label cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def is_on_screen(stream: TextIO | None) -> bool:
    """Whether `stream` is a terminal. Any other text may be kept or passed on, so it must hold no secret."""
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # a trainer's own stand-in for a stream, or a closed one
        return False


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` at each line, since trainers and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        text = record.getMessage() if is_on_screen(sys.stderr) else masked(record.getMessage())
        try:
            print(f"[memsafe] {level}{printable(text)}", file=sys.stderr, flush=True)
        except (OSError, ValueError):  # a full disk or a closed pipe must not end the run
            return


class Notices(logging.Filter):
    """Remembers what the user has been told, so that nothing is said twice. Each `Runtime` has its own."""

    def __init__(self) -> None:
        super().__init__()
        self._first_callers: dict[str, object] = {}

    def is_new(self, key: str) -> bool:
        """True the first time that `key` is given, and false from then on. Safe to call from any thread."""
        caller = object()
        return self._first_callers.setdefault(key, caller) is caller

    def filter(self, record: logging.LogRecord) -> bool:
        key = getattr(record, "once", None)
        return key is None or self.is_new(key)

    def attach(self) -> None:
        """Make this the object that `warn_once` consults."""
        log.filters = [other for other in log.filters if not isinstance(other, Notices)] + [self]


def warn_once(message: str, key: str | None = None) -> None:
    """Log a warning, unless one with the same `key` has been logged. The key is by default the message."""
    log.warning("%s", message, extra={"once": key or message})


log = logging.getLogger("paddle_memsafe")
log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False
Notices().attach()  # for functions such as `paste_masks_rle`, which work without a runtime
