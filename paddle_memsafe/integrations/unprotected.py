"""Tells the user, once, about something that no guard covers."""

from __future__ import annotations

import os

from ..errors import first_mention
from ..findings import Finding
from ..monitor.board import Board
from ..monitor.command import run_command

__all__ = ["report_unprotected"]

_DEFAULT_FIX = "None is needed if memory suffices. docs/support.md lists the code that the guards cover."


def report_unprotected(message: str, fix: str = _DEFAULT_FIX) -> None:
    """Log an `unprotected` warning and record it, also if the record has yet to begin. A repeat is dropped."""
    from .watching import announce, report  # not at the top, because it loads NumPy

    if not first_mention(message):
        return
    finding = Finding("unprotected", "warning", message, fix)
    if not run_command():
        report(finding)
    # Once for a rank, however many loader workers or child processes meet the same thing.
    elif Board.shared().first_time(f"{os.environ.get('PADDLE_TRAINER_ID')} {message}"):
        announce(finding)
        Board.shared().post("unprotected", pid=os.getpid(), finding=finding.to_json())
