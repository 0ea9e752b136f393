"""Tells the user, once, about something that no guard covers."""

from __future__ import annotations

from ..errors import first_mention
from ..findings import Finding

__all__ = ["report_unprotected"]

_DEFAULT_FIX = "None is needed if memory suffices. docs/support.md lists the code that the guards cover."


def report_unprotected(message: str, fix: str = _DEFAULT_FIX) -> None:
    """Log an `unprotected` warning, and record it if a run is being recorded. A repeated message is dropped."""
    from .watching import report  # not at the top, because it loads NumPy

    if first_mention(message):
        report(Finding("unprotected", "warning", message, fix))
