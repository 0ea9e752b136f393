"""Watches `fit`, `evaluate` and `predict` of Paddle's high-level `Model`, for `MemSafeCallback`.

Paddle's callback hooks see neither the batch nor an exception, and an exception skips every end hook. So for the
length of one such call, a few methods of the model and of its list of callbacks are wrapped.

The three methods themselves cannot be patched. In `model.fit(callbacks=[MemSafeCallback()])`, Python looks up `fit`
before it makes the callback.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ....runtime import Patch, current
from ....runtime.loop import Loop
from ....runtime.rewiring import temporary_attr
from ....terms import Phase

__all__ = ["PATCHES", "ModelCall", "Watcher"]


@dataclass(eq=False)
class Watcher:
    """The state of one `MemSafeCallback`."""

    keywords: Mapping[str, Any]
    loop: Loop = field(default_factory=lambda: Loop("callback"))
    call: ModelCall | None = None
    """The current or pending call of `fit`, `evaluate` or `predict`."""


class ModelCall:
    """One call of `fit`, `evaluate` or `predict`. Each of its watchers gets a record of its own.

    `callback_list` is Paddle's. It is None if the user calls the hooks by hand.
    """

    def __init__(self, watchers: Sequence[Watcher], callback_list: Any = None, save_dir: str | None = None) -> None:
        self.phase: Phase | None = None
        """The outermost phase, while the call is open."""
        self.epoch: int | None = None
        self._watchers = watchers
        self._save_dir = save_dir
        self._is_run_by_paddle = callback_list is not None
        self._thread = threading.get_ident()
        self._wrappers_running = 0
        self._while_open = ExitStack()
        for watcher in watchers:
            watcher.call = self
        if callback_list is not None:  # which lives only as long as the call
            callback_list._call = functools.partial(self._end_on_error, callback_list._call)

    def begin(self, model: Any, phase: Phase) -> None:
        """Does nothing if the call is open, as for an evaluation inside `fit`."""
        if self.phase:
            return
        self.phase, layers = phase, current().layers
        # Worked out first, so that one callback's `log_dir` or `monitor` does not reach the next one.
        own_settings = [layers.settings_with(watcher.keywords) for watcher in self._watchers]
        try:
            for watcher, settings in zip(self._watchers, own_settings):
                if settings.enable or not any(other.enable for other in own_settings):
                    self._while_open.enter_context(layers.scope(watcher.keywords))
                watcher.loop.end_if_abandoned = self._end_if_abandoned
                watcher.loop.begin(self._save_dir, {"model": model.network}, settings=settings, group=self)
        except BaseException as error:
            self.end(error)
            raise
        wrappers: dict[str, Callable[..., Any]] = {"_run_one_epoch": self._end_on_error}
        wrappers.update({f"{each}_batch": functools.partial(self._step, each) for each in Phase})
        for name, wrapper in wrappers.items():
            if hasattr(model, name):
                wrapped = functools.partial(wrapper, getattr(model, name))
                self._while_open.enter_context(temporary_attr(model, name, wrapped))

    def end(self, error: BaseException | None = None) -> None:
        self.phase = None
        for watcher in reversed(self._watchers):
            if watcher.call is self:
                watcher.call = None
                watcher.loop.force_end(error)
        self._while_open.close()

    def _step(self, phase: Phase, stock: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        innermost = current().loops.innermost()
        is_inside_another_call = any(isinstance(loop.group, ModelCall) and loop.group is not self for loop in innermost)
        for watcher in self._watchers:
            if watcher.loop.is_open and not is_inside_another_call:
                watcher.loop.step(phase, shape=inputs, epoch=self.epoch)
        return self._end_on_error(stock, inputs, *args, **kwargs)

    def _end_on_error(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._wrappers_running += 1
        try:
            return stock(*args, **kwargs)
        except BaseException as error:
            if self._wrappers_running == 1:  # otherwise another callback may still catch it
                self.end(error)
            raise
        finally:
            self._wrappers_running -= 1

    def _end_if_abandoned(self) -> None:
        """If the call's thread gets here outside every wrapper, the call has already raised."""
        if self._is_run_by_paddle and not self._wrappers_running and threading.get_ident() == self._thread:
            self.end(RuntimeError("the loop ended with an exception outside a step"))


def _config_callbacks(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each of the three methods calls this first."""
    callback_list = stock(*args, **kwargs)
    current().loops.end_abandoned()
    watchers = [getattr(callback, "_watcher", None) for callback in callback_list]
    idle = list(dict.fromkeys(each for each in watchers if isinstance(each, Watcher) and not each.loop.is_open))
    if idle:
        save_dir = kwargs.get("save_dir")
        ModelCall(idle, callback_list, save_dir if isinstance(save_dir, str) else None)
    return callback_list


PATCHES = [
    Patch(
        "paddle.hapi.callbacks",
        "config_callbacks",
        "callbacks model ...",
        _config_callbacks,
        "the end of a callback's record after an exception outside a step",
    )
]
