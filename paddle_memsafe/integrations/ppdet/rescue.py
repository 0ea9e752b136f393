"""Saves the training when one of its steps runs out of memory, as a checkpoint that `-r` resumes from."""

from __future__ import annotations

import copy
import glob
import itertools
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...diagnose.reruns import command_of
from ...log import log
from ...runtime import settings
from ...runtime.loop import Loop
from ...runtime.setup import live_evidence
from ...shortages import shortage_of
from ...terms import Phase

__all__ = ["saving_on_shortage"]

_PREFIX = "memsafe_rescue"
_CHANGES_WEIGHTS = re.compile(r"paddle\.(.*optimizer|amp\.grad_scaler)|ppdet\.optimizer|paddleslim.*prun")
"""Modules that, if they fail, may have updated only some of the weights, or of their averages."""


@contextmanager
def saving_on_shortage(trainer: Any, loop: Loop) -> Iterator[None]:
    """Around `Trainer.train`. The exception passes through."""
    steps_before = _steps_done(trainer)
    try:
        yield
    except Exception as error:
        if settings().enable and shortage_of(error) and _steps_done(trainer) != steps_before:
            loop.explain(error)  # while the failed step's variables still exist
            _rescue(trainer, error)
        raise


def _steps_done(trainer: Any) -> int | None:
    """A learning rate scheduler calls its count of steps `last_epoch`."""
    return getattr(getattr(trainer, "lr", None), "last_epoch", None)


def _rescue(trainer: Any, error: Exception) -> None:
    if trainer.status.get("mode") == Phase.EVAL or "weight" in trainer.status:
        return  # the trainer saves its own checkpoint just before it evaluates
    if reason := _reason_not_to_save(trainer, error):
        log.warning(f"the training was not saved, because {reason}")
        return
    traceback.clear_frames(error.__traceback__)  # frees the failed step's tensors
    path = _unused_path(trainer)
    try:
        _save(trainer, path)
    except Exception as failure:
        for suffix in (".pdparams", ".pdema", ".pdopt"):
            with suppress(OSError):
                os.remove(path + suffix)
        log.warning(f"the training state could not be saved: {failure}")
    else:
        resume = command_of(live_evidence("PaddleDetection")).with_flag("--resume", path).line()
        log.warning(f"the training was saved as it was before this step. With the cause mended, resume it: {resume}")


def _reason_not_to_save(trainer: Any, error: Exception) -> str | None:
    if type(trainer).train.__module__ != "ppdet.engine.trainer":
        return f"{type(trainer).__name__} has checkpoints of its own kind"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_scaling_the_loss = frame.f_code.co_name == "scale"
        is_update = _CHANGES_WEIGHTS.match(frame.f_globals.get("__name__", "")) and not is_scaling_the_loss
        if is_update or frame.f_code.co_name == "set_state_dict":
            return "memory ran out in the middle of an update of the weights"
    return None


def _unused_path(trainer: Any) -> str:
    """Beside the trainer's own checkpoints. An earlier rescue may be what this run resumed from, so it stays."""
    savers = (callback for callback in trainer._callbacks if type(callback).__name__ == "Checkpointer")
    folder = next((saver.save_dir for saver in savers), trainer.cfg.save_dir)
    name = f"{_PREFIX}_rank{trainer._local_rank}" if trainer._local_rank else _PREFIX
    paths = (os.path.join(folder, f"{name}_{number}" if number > 1 else name) for number in itertools.count(1))
    return next(path for path in paths if not glob.glob(f"{glob.escape(path)}.pd*"))


def _save(trainer: Any, path: str) -> None:
    """In the trainer's format. Its own function saves only on rank 0, which may not be the one that failed."""
    import paddle

    weights = getattr(trainer.model, "student_model", trainer.model).state_dict()
    if trainer.use_ema:  # the averages take the usual name
        paddle.save(weights, f"{path}.pdema")
        weights = copy.copy(trainer.ema).apply()
    paddle.save(weights, f"{path}.pdparams")
    # The trainer resumes at the epoch after `last_epoch` finished ones, and so repeats this one.
    paddle.save({**trainer.optimizer.state_dict(), "last_epoch": trainer.status["epoch_id"]}, f"{path}.pdopt")
