"""Holds SIGTERM back for a short while, so that a training can be saved between two steps."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

__all__ = ["HeldSigterm"]

_SECONDS_TO_WAIT = 20  # for the step to end. Schedulers commonly send SIGKILL after 30
_SECONDS_TO_SAVE = 120
_SIGACTION_BYTES = 512  # more than the structure takes on any system
_END_OF_WATCH = 0


class HeldSigterm:
    """Inside `holding`, SIGTERM only sets `is_pending`. `release` then lets it do what it would have done.

    A thread releases it if the main thread does not, as when that waits for another rank and runs no Python code.
    `before_release` is called first, from either thread. The second thread calls `on_arrival` as soon as the signal comes.
    """

    def __init__(
        self, on_arrival: Callable[[], None], before_release: Callable[[], None], seconds: float = _SECONDS_TO_WAIT
    ) -> None:
        self.is_pending = False
        self.is_saving = False
        """While this is set, the thread waits longer."""
        self._on_arrival = on_arrival
        self._before_release = before_release
        self._seconds = seconds
        self._is_installed = self._is_overdue = False
        self._released = threading.Event()
        # Paddle's handler is set from C, so Python neither knows it nor could put it back.
        self._native_action = ctypes.create_string_buffer(_SIGACTION_BYTES)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Does nothing on Windows, outside the main thread, or if SIGTERM is ignored."""
        self._previous = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        if os.name != "posix" or not is_main or self._previous in (signal.SIG_IGN, None):
            yield
            return
        reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._sigaction = ctypes.CDLL(None).sigaction
        self._sigaction(signal.SIGTERM, None, self._native_action)
        # Python writes to this as the signal arrives, even while it cannot run a handler.
        self._other_wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if self._other_wakeup != -1:  # an event loop needs it
            signal.set_wakeup_fd(self._other_wakeup)
        signal.signal(signal.SIGTERM, self._note)
        self._is_installed = True
        _HOLDERS.append(self)
        # The thread closes its copy at the first SIGTERM. Python prints an error if a later signal finds no reader.
        threading.Thread(target=self._watch, args=[reader.dup()], name="memsafe-sigterm", daemon=True).start()
        try:
            yield
        finally:
            _HOLDERS.remove(self)
            self.release()
            self._wake(_END_OF_WATCH)
            self._writer.close()
            reader.close()

    def release(self) -> None:
        """Put the earlier handler back, and give it the signal if one came. Call it from the main thread."""
        self._uninstall()
        self._released.set()
        if self.is_pending:
            self.is_pending = False
            self._before_release()
            signal.raise_signal(signal.SIGTERM)

    def _uninstall(self) -> None:
        if not self._is_installed:
            return
        self._is_installed = False
        if self._other_wakeup == -1 and (newer := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(newer)
        if signal.getsignal(signal.SIGTERM) == self._note:  # else the script has set its own since
            signal.signal(signal.SIGTERM, self._previous)
            self._sigaction(signal.SIGTERM, self._native_action, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        if self._is_overdue:
            self.release()
        else:
            self._wake(number)

    def _wake(self, number: int) -> None:
        with suppress(OSError):
            self._writer.send(bytes([number]))

    def _watch(self, reader: socket.socket) -> None:
        with reader:
            while (received := reader.recv(1)) != bytes([signal.SIGTERM]):
                if received in (b"", bytes([_END_OF_WATCH])):
                    return
        self._on_arrival()
        if self._released.wait(self._seconds) or (self.is_saving and self._released.wait(_SECONDS_TO_SAVE)):
            return
        if signal.getsignal(signal.SIGTERM) == self._note:
            self._is_overdue = True
            self._before_release()
            self._sigaction(signal.SIGTERM, self._native_action, None)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


_HOLDERS: list[HeldSigterm] = []


def _forget_in_child() -> None:
    """A loader ends its workers with SIGTERM, which must neither wait nor count as the trainer's."""
    for holder in reversed(_HOLDERS):
        holder.is_pending = False
        holder._uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
