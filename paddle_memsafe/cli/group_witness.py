"""Tells a signal that was sent to a whole process group, as by `kill %1`, from one that was sent to this process."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

__all__ = ["GroupWitness"]

_SECONDS_TO_ANSWER = 2
# It reads a signal's number, and answers with that number if the signal is waiting for it, or else with 0.
_PROGRAM = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, bytes([signal.sigwait(list(asked)) if asked[0] in signal.sigpending() else 0]))
"""


class GroupWitness:
    """A small idle process in this process's group, with every signal blocked. It ends when this process does.

    The receiver of a signal cannot see how it was addressed. But if the witness has it too, it was sent to the group.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
        )

    def also_got(self, number: int) -> bool:
        """Ask once for each signal that arrives. One handler may interrupt another, so answers go through a set."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers
        with suppress(OSError):
            questions.write(bytes([number]))
            if select.select([answers], [], [], _SECONDS_TO_ANSWER)[0]:
                self._seen.update(os.read(answers.fileno(), 1))
        was_seen = number in self._seen
        self._seen.discard(number)
        return was_seen

    def close(self) -> None:
        with self._process:
            self._process.kill()
