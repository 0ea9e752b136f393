"""Runs a child as if the shell had: signals, the terminal and the exit status pass through, and no orphan stays."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

__all__ = ["Supervisor"]

_POSIX = os.name == "posix"
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGTSTP")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS, _TICK_SECONDS = 0.05, 0.25


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


class Supervisor:
    """Starts `command` in a process group of its own, because PaddleOCR's signal handlers kill their whole group."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.asked_to_stop = False
        """Whether a signal that asks a process to end was passed on."""
        self._terminal: int | None = None
        self._family: set[psutil.Process] = set()
        self._had_terminal = False
        # A shell script starts a background job with SIGINT ignored, and such a job must leave the terminal alone.
        if _POSIX and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            with suppress(OSError):
                self._terminal = os.open("/dev/tty", os.O_RDWR)
        self._group = os.getpgrp() if _POSIX else 0
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so that none is lost from sight
        prepare = self._prepare_child if _POSIX else None
        self._child = subprocess.Popen(command, env=environment, preexec_fn=prepare, close_fds=False)
        self.pid = self._child.pid
        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        # A signal that was ignored, as under nohup, stays ignored.
        self._handlers = {n: signal.signal(n, self._forward) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}

    def wait(self, tick: Callable[[], None] = lambda: None) -> int:
        """Wait for the end, calling `tick` four times a second. Returns the exit status, or 128 + the killing signal."""
        next_tick = 0.0
        try:
            while self._poll() is None:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    if sys.platform != "linux":  # where orphans are not adopted, they must be known beforehand
                        self._family = set(psutil.Process().children(recursive=True)) or self._family
                    tick()
                time.sleep(_POLL_SECONDS)
        finally:
            self._had_terminal = self._pass_terminal(self.pid, self._group)
            self._end_family()
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
        return self._child.returncode if self._child.returncode >= 0 else 128 + self.killed_by

    @property
    def killed_by(self) -> int:
        """The signal that ended the child, or 0."""
        return max(0, -(self._child.returncode or 0))

    def pass_on_ctrl_c(self) -> None:
        """Only the child's group got that signal. A shell loop around this command must get it too, to stop."""
        if self._had_terminal and self.killed_by == signal.SIGINT and not self.asked_to_stop:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.killpg(self._group, signal.SIGINT)

    def _prepare_child(self) -> None:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        self._pass_terminal(self._group, os.getpid())

    def _pass_terminal(self, holder: int, taker: int) -> bool:
        passed = False
        if self._terminal is not None:
            previous = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            with suppress(OSError):
                if os.tcgetpgrp(self._terminal) == holder:
                    os.tcsetpgrp(self._terminal, taker)
                    passed = True
            signal.signal(signal.SIGTTOU, previous)
        return passed

    def _forward(self, number: int, frame: Any) -> None:
        self.asked_to_stop |= signal.Signals(number).name in _FORWARDED[:4]
        if _POSIX:  # on Windows the console already sends Ctrl-C to the child
            with suppress(OSError):
                os.kill(self.pid, number)

    def _poll(self) -> int | None:
        if not _POSIX:
            return self._child.poll()
        while self._child.returncode is None:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if pid == 0:
                break
            if pid == self.pid and not os.WIFSTOPPED(status):
                self._child.returncode = os.waitstatus_to_exitcode(status)
            elif pid == self.pid and os.WSTOPSIG(status) != signal.SIGSTOP:
                self._stop_with_child()
        return self._child.returncode

    def _stop_with_child(self) -> None:
        """Ctrl-Z: stop as well, so that the shell gets its prompt back, and wake the child on `fg` or `bg`."""
        self._pass_terminal(self.pid, self._group)
        previous = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.killpg(self._group if self._terminal is not None else self.pid, signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, previous)
        self._pass_terminal(self._group, self.pid)
        os.killpg(self.pid, signal.SIGCONT)

    def _end_family(self) -> None:
        left = list(self._family | set(psutil.Process().children(recursive=True)))
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in left:
                with suppress(psutil.Error):
                    stop(process)
            _, left = psutil.wait_procs(left, timeout=2)
