"""The `paddle.callbacks.Callback`: a thin adapter over the recorder."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any

from .errors import require
from .findings import Finding
from .integrations import enable, install_framework, patching, state
from .integrations.watching import Watch, sweep
from .monitor.census import named_roots
from .settings import Settings

__all__ = ["MemSafeCallback"]

install_framework()  # before Paddle loads, if it has not yet
if TYPE_CHECKING:
    from paddle.callbacks import Callback
else:
    Callback = require("paddle", "paddlepaddle-gpu (or paddlepaddle, for a CPU)").callbacks.Callback


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


class MemSafeCallback(Callback):
    """Records GPU and host memory at each step, warns of leaks, and explains an out-of-memory error.

    >>> model.fit(data, callbacks=[MemSafeCallback(log_dir="output/memsafe")])
    >>> MemSafeCallback().attach(trainer)  # a PaddleDetection Trainer
    >>> MemSafeCallback().attach_ppocr()  # PaddleOCR's train and eval loops

    Keywords are the settings of the `memsafe` config block.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        Settings.of(settings)
        install_framework()
        self._settings = settings
        self._watch = Watch("callback")
        self._watch.check_alive = self._check_alive
        self._frame: FrameType | None = None
        self._scope = ExitStack()
        self._loop: str | None = None
        self._epoch: int | None = None

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far."""
        return self._watch.findings

    def attach(self, trainer: Any) -> MemSafeCallback:
        """Watch and protect a PaddleDetection `Trainer`."""
        from .integrations.ppdet.trainer import attach

        enable()
        attach(trainer, self._watch, self._settings)
        return self

    def attach_ppocr(self) -> MemSafeCallback:
        """Watch and protect PaddleOCR's loops in this process."""
        from .integrations.ppocr.program import job

        enable(**self._settings)
        job.watch = self._watch
        return self

    def set_model(self, model: Any) -> None:
        sweep()
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("train")

    def on_eval_begin(self, logs: Any = None) -> None:
        self._begin("eval")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_end(self, logs: Any = None) -> None:
        self._finish(None)

    def on_eval_end(self, logs: Any = None) -> None:
        if self._loop == "eval":  # and not an evaluation inside `fit`
            self._finish(None)

    def on_predict_end(self, logs: Any = None) -> None:
        self._finish(None)

    def _begin(self, loop: str) -> None:
        if self._loop:
            return
        with ExitStack() as scope:
            scope.enter_context(state.overridden(self._settings))
            save_dir = named_roots({}).get("save_dir") if loop == "train" else None  # an argument of `fit`
            self._watch.begin(save_dir if isinstance(save_dir, str) else None, {"model": self.model.network})
            # Hooks see neither the batch nor an exception, so the steps themselves are wrapped.
            for phase in ("train", "eval", "predict"):
                step = functools.partial(self._step, getattr(self.model, f"{phase}_batch"), phase)
                scope.enter_context(patching.temporary_attr(self.model, f"{phase}_batch", step))
            self._loop, self._epoch, self._scope = loop, None, scope.pop_all()
        self._frame = next(
            (frame for frame in _stack() if frame.f_code.co_name in ("fit", "evaluate", "predict")), None
        )

    def _check_alive(self) -> None:
        """An exception in the loader or in another callback skips every end hook."""
        if self._loop and self._frame and self._frame not in _stack():
            self._finish(RuntimeError("the loop ended with an exception outside a step"))

    def _step(self, stock: Callable[..., Any], phase: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._watch.step(phase, shape=inputs, epoch=self._epoch)
        try:
            return stock(inputs, *args, **kwargs)
        except BaseException as error:
            self._finish(error)
            raise

    def _finish(self, error: BaseException | None) -> None:
        if self._loop:
            self._loop = self._frame = None
            self._watch.abandon(error)
            self._scope.close()
