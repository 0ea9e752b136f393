"""The `Runtime` object, and the global variable that says which one is current."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from ..log import Notices
from ..monitor.messages import Origin
from ..settings import Settings
from .layers import SettingLayers
from .open_loops import OpenLoops
from .patching import Patch, Patcher
from .reporting import DEFAULT_FIX, Reporter
from .threads import ThreadValues

__all__ = ["Framework", "Runtime", "current", "drop", "is_on", "report_unprotected", "settings", "when_on"]

_State = TypeVar("_State")


@dataclass(frozen=True)
class Framework:
    """The little that the runtime needs from a framework such as Paddle."""

    layers_in: Callable[[Any], list[Any]]
    """A network's layers, itself included. Empty for any object that is not a network."""
    no_grad: Callable[[], AbstractContextManager[Any]]
    on_step: Callable[[], None] = lambda: None
    """Called as a watched loop begins, and at each of its steps."""


class Runtime:
    """Owns everything that `enable`, `watch` and the callback set up."""

    def __init__(self) -> None:
        self.threads = ThreadValues()
        self.notices = Notices()
        self.layers = SettingLayers(self.threads)
        self.loops = OpenLoops(self.threads)
        self.loader_owner = self.threads.new(Origin)
        """Set in a loader's worker or thread: whom it loads for."""
        self.reporter = Reporter(self.notices, self.loops, self.loader_owner)
        self.patcher = Patcher(on_refusal=self.reporter.unprotected)
        self.frameworks: dict[str, Framework] = {}
        self.is_protecting = False
        """Whether `enable` has been called. `watch` alone records, but protects no trainer."""
        self.cleanup = ExitStack()
        """Integrations add what must be undone when the runtime is dropped."""
        self._states: dict[type, object] = {}
        self._thread_start = Patch("threading", "Thread.start", "self", self._start_thread, "settings in new threads")

    def state(self, kind: type[_State]) -> _State:
        """This runtime's one instance of a class, made on first use. Integrations use it in place of globals."""
        found = self._states.get(kind)
        return cast(_State, self._states.setdefault(kind, kind()) if found is None else found)

    def follow_threads(self) -> None:
        """From now on, a new thread takes the settings and the open loops of the thread that starts it."""
        self.patcher.install([self._thread_start])

    def origin(self) -> Origin:
        """The process and thread that own this loader, or else this thread."""
        return self.loader_owner.get() or Origin(os.getpid(), threading.get_ident())

    def close(self) -> None:
        """End every open loop, and restore all stock code."""
        self.loops.end_all()
        self.cleanup.close()
        self.patcher.remove_all()

    def _start_thread(self, stock: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        self.threads.pass_to(thread)
        stock(thread)


def _new_runtime() -> Runtime:
    runtime = Runtime()
    runtime.notices.attach()
    return runtime


_current = _new_runtime()


def current() -> Runtime:
    """The runtime of this process. It does nothing until something is installed in it."""
    return _current


def drop() -> None:
    """Close the current runtime, and start again with an empty one."""
    global _current
    dropped = _current
    dropped.close()
    _current = _new_runtime()
    dropped.patcher.successor = _current.patcher


def settings() -> Settings:
    """The settings in force for the calling thread."""
    return _current.layers.settings()


def is_on(key: str) -> bool:
    """Whether the toolkit is enabled for the calling thread, and the setting `key` is not off."""
    return settings().is_on(key)


def when_on(key: str) -> Callable[[], bool]:
    """`is_on` as a `Patch.when`."""
    return functools.partial(is_on, key)


def report_unprotected(message: str, fix: str = DEFAULT_FIX) -> None:
    """Tell the user, once, about something that no guard covers."""
    _current.reporter.unprotected(message, fix)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _current.patcher.after_fork())
