"""Lets `trainer.register_callbacks([MemSafeCallback()])` do what `MemSafeCallback().attach(trainer)` does.

That method cannot be patched: Python looks it up before it makes the callback, which may be the first use of this
package. But the method goes on to ask whether the callback is an instance of PaddleDetection's `Callback`, and then
builds a `ComposeCallback`. Those two steps are met here.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from ...errors import MemSafeError
from ...runtime import Patch, current, report_unprotected
from ..frameworks.paddle.hapi import Watcher

__all__ = ["registrable_class"]


def registrable_class(kind: type, base: type) -> type:
    """What a callback of class `kind` gives as its `__class__`, so that `isinstance` takes it for a `base` too."""
    current().patcher.install([_COMPOSE])
    return _with_base(kind, base)


@functools.cache
def _with_base(kind: type, base: type) -> type:
    return type(kind.__name__, (kind, base), {"__module__": kind.__module__})


def _compose(stock: Callable[..., None], self: Any, callbacks: Iterable[Any]) -> None:
    """Attach our callbacks, and leave them out: these hooks have the names of Paddle's, but other arguments."""
    others = []
    for callback in callbacks:
        if not isinstance(getattr(callback, "_watcher", None), Watcher):
            others.append(callback)
            continue
        trainer = _owner_of(callbacks)
        callback.attach(trainer)
        if not hasattr(trainer, "evaluate"):  # such as the `Tracker` of multi-object tracking
            report_unprotected(f"The callback does not know the loops of {type(trainer).__name__}, and records none.")
    stock(self, others)


def _owner_of(callbacks: object) -> Any:
    """The trainer whose method is running. In `test` mode, nothing else leads to it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if getattr(owner, "_callbacks", None) is callbacks:
            return owner
    raise MemSafeError("pass MemSafeCallback to trainer.register_callbacks, or call its attach(trainer)")


_COMPOSE = Patch("ppdet.engine.callbacks", "ComposeCallback.__init__", "self callbacks", _compose, "register_callbacks")
