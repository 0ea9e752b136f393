"""The `paddle.callbacks.Callback`: a thin adapter over the recorder."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .errors import require
from .findings import Finding
from .integrations import enable, patch_frameworks
from .integrations.frameworks.paddle.hapi import ModelCall, Watcher
from .integrations.shared.trainer_loops import record_with
from .settings import Settings
from .terms import Phase
from .trainers import TRAINERS, trainer_named

__all__ = ["MemSafeCallback"]

patch_frameworks()  # before Paddle loads, if it has not yet
if TYPE_CHECKING:
    from paddle.callbacks import Callback
else:
    Callback = require("paddle", "paddlepaddle-gpu (or paddlepaddle, for a CPU)").callbacks.Callback


class MemSafeCallback(Callback):
    """Records GPU and host memory at each step, warns of leaks, and explains an out-of-memory error.

    >>> model.fit(data, callbacks=[MemSafeCallback(log_dir="output/memsafe")])
    >>> trainer.register_callbacks([MemSafeCallback()])  # a PaddleDetection Trainer
    >>> MemSafeCallback().attach(trainer)  # the same
    >>> MemSafeCallback().attach_ppocr()  # PaddleOCR's train and eval loops

    Keywords are the settings of the `memsafe` config block.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        Settings.of(settings)
        patch_frameworks()
        self._watcher = Watcher(settings)
        self._offer_to_ppdet()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """PaddleDetection accepts only instances of its own `Callback`, and may be imported after this one is made."""
        return self._offer_to_ppdet()

    def _offer_to_ppdet(self) -> type:
        base = getattr(sys.modules.get("ppdet.engine.callbacks"), "Callback", None)
        if base is None:
            return type(self)
        from .integrations.ppdet.callbacks import registrable_class

        return registrable_class(type(self), base)

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far."""
        return self._watcher.loop.findings

    def attach(self, trainer: Any) -> MemSafeCallback:
        """Watch and protect a PaddleDetection `Trainer`, or all the loops in this process of the trainer with this name."""
        if isinstance(trainer, str):
            named = trainer_named(trainer, [each for each in TRAINERS if each.takes_callback])
            enable(**self._watcher.keywords)
            record_with(named, self._watcher.loop)
            return self
        from .integrations.ppdet.trainer import attach

        enable()
        attach(trainer, self._watcher.loop, self._watcher.keywords)
        return self

    def attach_ppocr(self) -> MemSafeCallback:
        """The same as `attach("PaddleOCR")`."""
        return self.attach("PaddleOCR")

    def set_model(self, model: Any) -> None:
        patch_frameworks()  # again, in case `disable` was called since this callback was made
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin(Phase.TRAIN)

    def on_eval_begin(self, logs: Any = None) -> None:
        self._begin(Phase.EVAL)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin(Phase.PREDICT)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._watcher.call:
            self._watcher.call.epoch = epoch

    def on_train_end(self, logs: Any = None) -> None:
        self._end(Phase.TRAIN)

    def on_eval_end(self, logs: Any = None) -> None:
        self._end(Phase.EVAL)

    def on_predict_end(self, logs: Any = None) -> None:
        self._end(Phase.PREDICT)

    def _begin(self, phase: Phase) -> None:
        call = self._watcher.call or ModelCall([self._watcher])
        call.begin(self.model, phase)

    def _end(self, phase: Phase) -> None:
        call = self._watcher.call
        if call and call.phase is phase:  # and not an evaluation inside `fit`
            call.end()
