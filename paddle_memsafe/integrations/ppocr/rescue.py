"""Saves the training when its evaluation runs out of memory.

Stock evaluates before it saves, so that failure would lose everything since the last checkpoint.
"""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ...diagnose.reruns import with_options
from ...log import log
from ...runtime.rewiring import global_of
from ...runtime.setup import live_evidence
from .run import ocr_run

__all__ = ["save_training"]

_PREFIX = "memsafe_rescue"


def save_training(train: Callable[..., Any], arguments: Mapping[str, Any], error: BaseException) -> None:
    """`error` has ended the call `train(**arguments)`. How far that had come is read from its local variables."""
    code, run = inspect.unwrap(train).__code__, ocr_run()
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
    variables = frames[0].f_locals if frames else {}
    progress: dict[str, Any] = {key: variables[key] for key in ("best_model_dict", "global_step") if key in variables}
    if arguments.get("ema"):  # the model holds the averaged weights while it is evaluated
        progress.update(ema=arguments["ema"], train_state=variables.get("_ema_train_state"))
    try:
        global_of(train, "save_model")(
            arguments["model"],
            arguments["optimizer"],
            run.save_dir,
            arguments["logger"],
            arguments["config"],
            prefix=_PREFIX,
            epoch=(run.epoch or 1) - 1,  # the trainer resumes at the next epoch, and this one is not finished
            **progress,
        )
    except Exception as failure:
        log.warning(f"the training state could not be saved: {failure}")
    else:
        checkpoint = os.path.join(run.save_dir or "", _PREFIX)
        resume = with_options(live_evidence("PaddleOCR"), {"Global.checkpoints": checkpoint}) or "run the same command."
        log.warning(f"evaluation cannot go on, but training was saved. With the cause mended, resume it: {resume}")
