"""Shares the controlling terminal between the shell's job and the script's process group."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

__all__ = ["Terminal"]


class Terminal:
    """The controlling terminal of this process. With no such terminal, no group ever holds it.

    Only one process group holds a terminal at a time. That group may read from it, and gets Ctrl-C and Ctrl-Z.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        if os.name == "posix":
            with suppress(OSError):
                self._descriptor = os.open("/dev/tty", os.O_RDWR)

    def is_held_by(self, group: int) -> bool:
        if self._descriptor is None:
            return False
        try:
            return os.tcgetpgrp(self._descriptor) == group
        except OSError:  # it has hung up
            return False

    def hand_over(self, holder: int, taker: int) -> bool:
        """Give the terminal to the group `taker`, if the group `holder` has it. Returns whether it did."""
        if self._descriptor is None or not self.is_held_by(holder):
            return False
        previous = signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or the call would stop a background process
        with suppress(OSError):
            os.tcsetpgrp(self._descriptor, taker)
        signal.signal(signal.SIGTTOU, previous)
        return True
