"""PaddleDetection's rescue checkpoint, which `-r` resumes from, and its part in `run --restarts`."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...diagnose.reruns import command_of
from ...monitor.resuming import may_restart
from ...runtime import Patch
from ...runtime.loop import Loop
from ...runtime.rewiring import global_of
from ...runtime.setup import live_evidence
from ...terms import Phase
from ..frameworks.paddle.protocols import Optimizer
from ..shared.rescue import Rescue, is_rescue_in, running_rescue, upcoming_resume_point
from ..shared.staging import move_files, scratch_in
from .protocols import DetectionTrainer

__all__ = ["PATCHES", "rescuing"]

_BEST = ".best.json"  # beside a rescue. The trainer's own checkpoints do not hold the best AP


@contextmanager
def rescuing(trainer: DetectionTrainer, loop: Loop) -> Iterator[None]:
    """Around `Trainer.train`. In a restart, it first loads the checkpoint that `run` has chosen."""
    saver = _saver_of(trainer)
    folder = saver.save_dir if saver else trainer.cfg.save_dir
    if point := upcoming_resume_point(folder):
        trainer.resume_weights(f"{point.path}.pdparams")
        if saver and point.best:
            saver.best_ap = point.best["ap"]
    rescue = _DetectionRescue(trainer, saver, loop, folder)
    rescue.note_best(rescue.best())
    with rescue.guarding():
        yield


def _saver_of(trainer: DetectionTrainer) -> Any:
    return next((callback for callback in trainer._callbacks if type(callback).__name__ == "Checkpointer"), None)


class _DetectionRescue(Rescue):
    def __init__(self, trainer: DetectionTrainer, saver: Any, loop: Loop, folder: str) -> None:
        super().__init__(loop, folder)
        self._saver = saver
        self._trainer = trainer
        self._steps_before = self._steps_done()

    def _steps_done(self) -> int | None:
        """A learning rate scheduler calls its count of steps `last_epoch`."""
        return getattr(getattr(self._trainer, "lr", None), "last_epoch", None)

    def best(self) -> dict[str, float]:
        return {"ap": float(self._saver.best_ap)} if self._saver else {}

    def finished(self) -> int:
        return int(self._trainer.status.get("epoch_id", 0))

    def has_unsaved_steps(self, error: BaseException | None) -> bool:
        status = self._trainer.status
        has_just_saved = status.get("mode") == Phase.EVAL or "weight" in status  # it saves before it evaluates
        return not has_just_saved and self._steps_done() != self._steps_before

    def refusal(self) -> str | None:
        kind = type(self._trainer)
        is_plain = kind.train.__module__ == "ppdet.engine.trainer"
        return None if is_plain else f"{kind.__name__} has checkpoints of its own kind"

    def write(self, path: str, error: BaseException | None) -> None:
        """The trainer's own function saves only on rank 0, which may not be the one that failed."""
        import paddle

        trainer = self._trainer
        weights = getattr(trainer.model, "student_model", trainer.model).state_dict()
        if trainer.use_ema:  # the averages take the usual name
            paddle.save(weights, f"{path}.pdema")
            averages = copy.copy(trainer.ema)
            averages.cycle_epoch = -1  # else `apply` may reset the averages that the training goes on with
            weights = averages.apply()
        paddle.save(weights, f"{path}.pdparams")
        paddle.save({**trainer.optimizer.state_dict(), "last_epoch": self.finished()}, f"{path}.pdopt")
        Path(path + _BEST).write_text(json.dumps(self.best()))

    def resume_command(self, path: str) -> str:
        return command_of(live_evidence("PaddleDetection")).with_flag("--resume", path).line()


def _save_model(
    stock: Callable[..., None],
    model: Any,
    optimizer: Optimizer,
    save_dir: str,
    save_name: str,
    last_epoch: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    import paddle

    rescue, arguments = running_rescue(), (model, optimizer, save_dir, save_name, last_epoch, *args)
    if (
        not (may_restart() and isinstance(rescue, _DetectionRescue))
        or rescue.refusal()
        or paddle.distributed.get_rank()
    ):
        stock(*arguments, **kwargs)
    elif save_name == "best_model":  # the same state as the checkpoint just before it
        with scratch_in(save_dir, global_of(stock, "logger")) as scratch:
            stock(model, optimizer, scratch, save_name, last_epoch, *args, **kwargs)
            rescue.note_best(rescue.best())
            move_files(scratch, save_dir)
    else:
        with rescue.saving(os.path.join(save_dir, save_name), last_epoch):
            stock(*arguments, **kwargs)


def _resume_weights(
    stock: Callable[..., None], trainer: DetectionTrainer, weights: str, *args: Any, **kwargs: Any
) -> None:
    """A training that goes on from its rescue must not save a worse model over its best one."""
    stock(trainer, weights, *args, **kwargs)
    path, saver = str(weights).removesuffix(".pdparams"), _saver_of(trainer)
    if saver and is_rescue_in(saver.save_dir, path) and os.path.isfile(path + _BEST):
        saver.best_ap = json.loads(Path(path + _BEST).read_text()).get("ap", saver.best_ap)


_PARAMETERS = "model optimizer save_dir save_name last_epoch ..."
PATCHES = [
    Patch("ppdet.utils.checkpoint", "save_model", _PARAMETERS, _save_model, "the checkpoints for --restarts"),
    Patch("ppdet.engine.trainer", "Trainer.resume_weights", "self weights ...", _resume_weights, "a rescue's best AP"),
]
