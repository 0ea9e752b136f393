"""Runs a child as if the shell had: signals, the terminal and the exit status pass through."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FrameType

from ..diagnose.crash_codes import CTRL_C_STATUS, crash_of, signed
from .descendants import OrphanedWorkers, die_with_parent
from .group_witness import GroupWitness
from .terminal import Terminal

__all__ = ["Supervisor"]


def _signals(*names: str) -> set[int]:
    """Those of the named signals that this system has."""
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


_POSIX = os.name == "posix"
_ASK_TO_END = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_SENT_BY_TERMINAL = _signals("SIGINT", "SIGQUIT", "SIGWINCH")
_SUSPEND_AND_RESUME = _signals("SIGTSTP", "SIGCONT")
_FORWARDED = _ASK_TO_END | _SENT_BY_TERMINAL | _SUSPEND_AND_RESUME | _signals("SIGUSR1", "SIGUSR2")
_NEEDS_TERMINAL = _signals("SIGTTIN", "SIGTTOU")  # a group gets these when it uses a terminal that it does not hold
_POLL_SECONDS = 0.05
_TICK_SECONDS = 0.25


class Supervisor:
    """Starts `command` in a process group of its own, because PaddleOCR's signal handlers kill their whole group.

    This process stays in the group of the shell's job, which may hold others, such as the pager of `run x.py | less`.
    The two groups are made to act as one: the terminal goes to whichever tries to use it, a signal for the job reaches
    both, and they are suspended and resumed together.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.asked_to_stop = False
        """Whether a signal that asks a process to end was passed on."""
        self._asked_to_suspend = False
        self._script_had_terminal = False
        self._terminal = Terminal()
        self._job_group = os.getpgrp() if _POSIX else 0
        self._workers = OrphanedWorkers()
        self._witness = GroupWitness() if _POSIX else None
        self._child = subprocess.Popen(
            command,
            env={**environment, **self._workers.environment},
            preexec_fn=_prepare_child if _POSIX else None,
            close_fds=False,
        )
        self.pid = self._child.pid
        self._handlers = {
            number: signal.signal(number, self._forward if number in _FORWARDED else self._job_needs_terminal)
            for number in _FORWARDED | _NEEDS_TERMINAL
            if signal.getsignal(number) != signal.SIG_IGN  # one that was ignored, as under nohup, stays ignored
        }

    def wait(self, tick: Callable[[], None] = lambda: None) -> int:
        """Wait for the end, calling `tick` four times a second. Returns the exit status, or 128 + the killing signal."""
        next_tick = 0.0
        try:
            while self._poll() is None:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    tick()
                time.sleep(_POLL_SECONDS)
        finally:
            self._script_had_terminal = self._terminal.hand_over(self.pid, self._job_group)
            self._workers.end()
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            if self._witness:
                self._witness.close()
        return self._child.returncode if self._child.returncode >= 0 else 128 + self.killed_by

    @property
    def killed_by(self) -> int:
        """The signal that ended the child, or 0."""
        return max(0, -(self._child.returncode or 0))

    @property
    def ending(self) -> str:
        """How the child ended, as a clause."""
        if self.killed_by:
            return f"it was ended by {signal.Signals(self.killed_by).name}"
        if crash := crash_of(self._child.returncode):
            return f"it crashed with {crash}"
        return f"it ended with status {self._child.returncode}"

    def pass_on_ctrl_c(self) -> None:
        """If Ctrl-C ended the script, die of it too. A shell loop around this command stops only on seeing that."""
        if self._child.returncode == CTRL_C_STATUS:
            raise SystemExit(signed(CTRL_C_STATUS))
        if self.killed_by != signal.SIGINT or not self._terminal.is_held_by(self._job_group):
            return
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self.asked_to_stop:
            signal.raise_signal(signal.SIGINT)
        elif self._script_had_terminal:  # so the rest of the job has not had the signal yet
            os.killpg(self._job_group, signal.SIGINT)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        self.asked_to_stop |= number in _ASK_TO_END
        if not self._witness:  # on Windows the console already sends Ctrl-C to the child
            return
        if number in _SUSPEND_AND_RESUME:
            self._asked_to_suspend = number == signal.SIGTSTP
            self._signal_script_group(number)
        elif self._witness.also_got(number) or (
            number in _SENT_BY_TERMINAL and self._terminal.is_held_by(self._job_group)
        ):
            self._signal_script_group(number)
        else:
            with suppress(OSError):
                os.kill(self.pid, number)

    def _job_needs_terminal(self, number: int, frame: FrameType | None) -> None:
        """A process of the job, such as a pager, has been suspended for using the terminal."""
        if self._terminal.hand_over(self.pid, self._job_group) or self._terminal.is_held_by(self._job_group):
            os.killpg(self._job_group, signal.SIGCONT)
        else:  # the job is in the background
            self._signal_script_group(number)
            self._suspend(number, whole_job=False)

    def _poll(self) -> int | None:
        if not _POSIX:
            return self._child.poll()
        while self._child.returncode is None:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)  # -1, to collect adopted orphans too
            if pid == 0:
                break
            if pid == self.pid and os.WIFSTOPPED(status):
                self._script_was_suspended(os.WSTOPSIG(status))
            elif pid == self.pid:
                self._child.returncode = os.waitstatus_to_exitcode(status)
        return self._child.returncode

    def _script_was_suspended(self, number: int) -> None:
        """Follow it, so that the shell sees the job stop. Whoever suspended the script by its pid will resume it."""
        if number in _NEEDS_TERMINAL:
            if self._terminal.hand_over(self._job_group, self.pid):
                self._signal_script_group(signal.SIGCONT)
            else:  # the job is in the background
                self._suspend(number, whole_job=True)
        elif self._asked_to_suspend:
            self._suspend(signal.SIGTSTP, whole_job=False)
        elif number == signal.SIGTSTP and self._terminal.is_held_by(self.pid):  # Ctrl-Z reached its group alone
            self._suspend(number, whole_job=True)

    def _suspend(self, number: int, whole_job: bool) -> None:
        """Suspend this process until `fg`, `bg` or SIGCONT, then resume the script."""
        self._asked_to_suspend = False
        self._terminal.hand_over(self.pid, self._job_group)
        previous = signal.signal(number, signal.SIG_DFL)
        if whole_job:
            os.killpg(self._job_group, number)
        else:
            os.kill(os.getpid(), number)
        signal.signal(number, previous)
        self._signal_script_group(signal.SIGCONT)

    def _signal_script_group(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self.pid, number)


def _prepare_child() -> None:
    os.setpgid(0, 0)
    die_with_parent()
