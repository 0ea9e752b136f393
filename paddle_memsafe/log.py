"""The package's log. Every line starts with `[memsafe]`, and goes to the application's logging or to standard error."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from .masking import masked

__all__ = ["Notices", "is_on_screen", "log", "printable", "warn_once"]

# Importing Paddle can put a handler with this format on the root logger. The application has not asked for it.
_FORMAT_OF_PADDLE = "[%(asctime)-15s] [%(levelname)8s] %(filename)s:%(lineno)s - %(message)s"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file name or a label cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def is_on_screen(stream: TextIO | None) -> bool:
    """Whether `stream` is a terminal. Any other text may be kept or passed on, so it must hold no secret."""
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # a trainer's own stand-in for a stream, or a closed one
        return False


class _Logger(logging.Logger):
    # `dictConfig` and `fileConfig` by default disable each logger that they do not name. A level still silences this one.
    disabled = property(lambda self: False, lambda self, value: None)

    def callHandlers(self, record: logging.LogRecord) -> None:
        """The application's handlers get the line. It is printed here only if none of them shows it."""
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        text = record.getMessage()
        record.msg, record.args = f"[memsafe] {level}{printable(masked(text))}", ()
        vars(record).pop("once", None)  # it may hold the message, secrets and all
        is_shown = False
        for handler in self._handlers_of_application():
            if record.levelno >= handler.level and handler.handle(record):
                is_shown |= _shows(handler)
        if not is_shown:
            line = f"[memsafe] {level}{printable(text)}" if is_on_screen(sys.stderr) else record.msg
            with suppress(OSError, ValueError):  # a full disk or a closed pipe must not end the run
                print(line, file=sys.stderr, flush=True)

    def _handlers_of_application(self) -> Iterator[logging.Handler]:
        for handler in [*self.handlers, *(logging.root.handlers if self.propagate else ())]:
            if getattr(handler.formatter, "_fmt", None) != _FORMAT_OF_PADDLE:
                yield handler


def _shows(handler: logging.Handler) -> bool:
    """False for a file. A handler of another kind, such as a queue's, may well end on the console."""
    if not isinstance(handler, logging.StreamHandler):
        return not isinstance(handler, logging.NullHandler)
    with suppress(AttributeError, OSError, ValueError):
        return handler.stream in (sys.stderr, sys.stdout) or handler.stream.fileno() in (1, 2)
    return False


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
log.__class__ = _Logger  # the application may have made and configured this logger already
log.setLevel(log.level or logging.INFO)
Notices().attach()  # for functions such as `paste_masks_rle`, which work without a runtime
