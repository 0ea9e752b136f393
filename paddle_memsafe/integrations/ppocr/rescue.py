"""PaddleOCR's rescue checkpoint, and its part in `run --restarts`.

Stock evaluates before it saves, so a failed evaluation needs a rescue too.
"""

from __future__ import annotations

import inspect
import logging
import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ...diagnose.reruns import with_options
from ...runtime import Patch
from ...runtime.loop import Loop
from ...runtime.rewiring import global_of
from ...runtime.setup import live_evidence
from ...terms import Phase
from ..rescue import Rescue, running_rescue, upcoming_resume_point
from .run import ocr_run

__all__ = ["PATCHES", "OcrRescue"]

_PROGRESS = ("best_model_dict", "global_step", "_ema_train_state")
_NOT_METRICS = ("start_epoch", "global_step", "is_float16")
_SILENT = logging.Logger("silent", logging.CRITICAL)  # stock would name the scratch folder


class OcrRescue(Rescue):
    """For the call `train(**arguments)`. How far that has come is read from its local variables."""

    def __init__(self, train: Callable[..., Any], arguments: Mapping[str, Any], loop: Loop) -> None:
        super().__init__(loop, _folder(arguments["config"]))
        self.is_writing = False
        self.has_failed_in_evaluation = False
        self._train = train
        self._arguments = arguments
        self._progress: dict[str, Any] = {}

    def epochs_done(self) -> int:
        return (ocr_run().epoch or 1) - 1

    def has_unsaved_steps(self, error: BaseException | None) -> bool:
        """Also keeps the variables that `write` needs, since a failed call's are cleared before that."""
        code = inspect.unwrap(self._train).__code__
        frames = traceback.walk_tb(error.__traceback__) if error else traceback.walk_stack(inspect.currentframe())
        for frame, _ in frames:
            if frame.f_code is code:
                variables = frame.f_locals
                self._progress = {key: variables[key] for key in _PROGRESS if key in variables}
                if isinstance(variables, dict):  # before Python 3.13 it is a copy, which would keep the step's tensors
                    variables.clear()
        first_step = self._arguments["pre_best_model_dict"].get("global_step", 0)
        return bool(self._progress.get("global_step", first_step) != first_step)

    def write(self, path: str, error: BaseException | None) -> None:
        arguments, progress = self._arguments, dict(self._progress)
        train_state = progress.pop("_ema_train_state", None)
        if arguments.get("ema"):  # the model holds the averaged weights while it is evaluated
            is_evaluating = self.has_failed_in_evaluation or ocr_run().phase is Phase.EVAL
            progress.update(ema=arguments["ema"], train_state=train_state if is_evaluating else None)
        folder, prefix = os.path.split(path)
        self.is_writing = True
        try:
            global_of(self._train, "save_model")(
                arguments["model"],
                arguments["optimizer"],
                folder,
                _SILENT,
                arguments["config"],
                prefix=prefix,
                epoch=self.epochs_done(),
                **progress,
            )
        finally:
            self.is_writing = False

    def resume_command(self, path: str) -> str:
        return with_options(live_evidence("PaddleOCR"), {"Global.checkpoints": path}) or "run the same command."


def _folder(config: Mapping[str, Any]) -> str:
    return str(config["Global"].get("save_model_dir") or ".")


def _save_model(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    rescue = running_rescue()
    if not isinstance(rescue, OcrRescue) or rescue.is_writing or not {"prefix", "epoch"} <= kwargs.keys():
        stock(*args, **kwargs)
    elif kwargs.get("is_best"):  # saved inside an epoch: a training resumed from it would skip the rest of that epoch
        stock(*args, **kwargs)
        best = kwargs.get("best_model_dict", {})
        rescue.note_best({key: value for key, value in best.items() if key not in _NOT_METRICS})
    else:
        folder = inspect.signature(stock).bind(*args, **kwargs).arguments["model_path"]
        with rescue.saving(os.path.join(folder, kwargs["prefix"]), kwargs["epoch"]):
            stock(*args, **kwargs)


def _load_model(
    stock: Callable[..., Any], config: Any, model: Any, optimizer: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """In a restart, a training loads the checkpoint that `run` has chosen. Only a training has an optimizer."""
    point = None if optimizer is None else upcoming_resume_point(_folder(config))
    if point is None:
        return stock(config, model, optimizer, *args, **kwargs)
    config = {**config, "Global": {**config["Global"], "checkpoints": point.path}}
    return {**stock(config, model, optimizer, *args, **kwargs), **point.best}


_MODULE, _PROTECTS = "ppocr.utils.save_load", "the checkpoints for --restarts"
PATCHES = [
    Patch(_MODULE, "save_model", "model optimizer model_path ...", _save_model, _PROTECTS),
    Patch(_MODULE, "load_model", "config model optimizer ...", _load_model, _PROTECTS),
]
