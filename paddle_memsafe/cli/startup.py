"""Runs inside the script's own Python, as that starts. `boot/sitecustomize.py` calls it. It must not load NumPy."""

from __future__ import annotations

import os
import sys
from types import TracebackType

from ..errors import MemSafeError
from ..integrations import enable
from ..integrations.shared import dry_run
from ..monitor.channel import Channel
from ..monitor.command import run_command
from ..monitor.messages import GuardedCodeLoaded
from ..runtime import current, daemons
from ..runtime.children import inherited_keywords
from ..runtime.uncaught import watch_for_uncaught_errors
from ..trainers import TRAINERS

__all__ = ["start"]


def start() -> None:
    enable(**inherited_keywords())
    current().patcher.install(daemons.PATCHES)
    _shorten_own_errors()
    if dry_run.SCRATCH_VARIABLE in os.environ:
        dry_run.start()
    elif run_command():
        watch_for_uncaught_errors()
        for module in (module for trainer in TRAINERS for module in trainer.guarded_modules):
            current().patcher.imports.before_import(module, lambda: Channel.shared().send(GuardedCodeLoaded()))


def _shorten_own_errors() -> None:
    """A bad setting is shown as one line, with no traceback."""
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, MemSafeError):
            print(f"paddle-memsafe: error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = excepthook
