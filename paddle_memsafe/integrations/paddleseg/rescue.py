"""PaddleSeg's rescue checkpoint, which `--resume_model` takes, and its part in `run --restarts`.

Stock validates before it saves, so a failed validation needs a rescue too. It keeps its best metric in local variables
of `train`, and a resumed training starts without them.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import json
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

from ...diagnose.reruns import command_of
from ...monitor.resuming import ResumePoint, may_restart
from ...runtime.loop import Loop
from ...runtime.rewiring import temporary_attr
from ...runtime.setup import live_evidence
from ...trainers.paddleseg import TRAINER
from ..shared.rescue import SILENT, Rescue, is_rescue_in, running_rescue
from ..shared.staging import move_files, scratch_in

__all__ = ["SegRescue"]

_BEST_VARIABLES = ("best_mean_iou", "best_model_iter", "best_ema_mean_iou", "best_ema_model_iter")
_BEST_FOLDERS = ("best_model", "ema_best_model")
_BEST, _WEIGHTS, _OPTIMIZER, _AVERAGES = "best.json", "model.pdparams", "model.pdopt", "ema_model.pdparams"


class SegRescue(Rescue):
    """For the call `train(**arguments)`. `point` is given in a restart."""

    unit = "iteration"

    def __init__(self, arguments: Mapping[str, Any], loop: Loop, point: ResumePoint | None) -> None:
        super().__init__(loop, arguments["save_dir"])
        self._arguments = arguments
        resumed = str(arguments["resume_model"] or "")
        digits = os.path.normpath(resumed).rpartition("_")[2]
        self._first = self._updated = self._finished = int(digits) if digits.isdecimal() else 0
        self._frame: FrameType | None = None
        """That of `train`, from its first update on."""
        self._ema_model: Any = None
        self._best: Mapping[str, float] = point.best if point else {}
        self._continues = resumed if point or is_rescue_in(self._folder, resumed) else None
        """The checkpoint of this same training that it goes on from."""
        if self._continues and not point and Path(resumed, _BEST).is_file():
            self._best = json.loads(Path(resumed, _BEST).read_text())
        self.note_best(self._best)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        import paddle

        save = functools.partial(self._save_whole, paddle.save)
        try:
            with super().guarding(), temporary_attr(paddle, "save", save) if may_restart() else nullcontext():
                yield
        finally:
            self._frame = self._ema_model = None

    def note_update(self) -> None:
        """Call from inside `train`, after each update of the weights."""
        self._updated += 1
        if self._frame is None:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            self._frame = next((frame for frame in frames if _BEST_VARIABLES[0] in frame.f_code.co_varnames), None)
            self._ema_model = self._read("ema_model").get("ema_model")
            self._restore()

    def _restore(self) -> None:
        """Give `train` back its best metric and its averaged weights, before it first needs them."""
        import paddle

        if not (self._frame and self._continues):
            return
        self._frame.f_locals.update(
            {name: int(value) if name.endswith("_iter") else value for name, value in self._best.items()}
        )
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))
        self._read()
        averages = os.path.join(self._continues, _AVERAGES)
        if self._ema_model is not None and os.path.isfile(averages):
            self._ema_model.set_state_dict(paddle.load(averages))

    def _read(self, *names: str) -> dict[str, Any]:
        """Those of these local variables of `train` that are set."""
        variables = self._frame.f_locals if self._frame else {}
        values = {name: variables[name] for name in names if name in variables}
        if isinstance(variables, dict):  # before Python 3.13 it is a copy, which would keep the step's tensors
            variables.clear()
        return values

    def finished(self) -> int:
        return self._finished

    def name_ending(self) -> str:
        return f"_iter_{self._finished}"

    def has_unsaved_steps(self, error: BaseException | None) -> bool:
        """Also keeps what `write` needs, since a failed call's variables are cleared before that.

        An iteration is unfinished until its validation and its checkpoint are done, so a resumed training does both.
        """
        updated, last = self._updated, self._arguments["iters"]
        if updated == self._first:
            return False
        self._best = {name: float(value) for name, value in self._read(*_BEST_VARIABLES).items()}
        variables = self._read("iter", "save_models")
        is_due = updated == last or updated % self._arguments["save_interval"] == 0
        has_saved = f"iter_{updated}" in map(os.path.basename, variables.get("save_models", ()))
        has_gone_on = variables.get("iter", updated) > updated
        self._finished = updated - 1 if is_due and not (has_saved or has_gone_on) else updated
        return bool(self._finished < last)

    def write(self, path: str, error: BaseException | None) -> None:
        import paddle

        paddle.save(self._arguments["model"].state_dict(), os.path.join(path, _WEIGHTS))
        paddle.save(self._arguments["optimizer"].state_dict(), os.path.join(path, _OPTIMIZER))
        if self._ema_model is not None:
            paddle.save(self._ema_model.state_dict(), os.path.join(path, _AVERAGES))
        Path(path, _BEST).write_text(json.dumps(self._best))

    def resume_command(self, path: str) -> str:
        evidence = live_evidence(TRAINER.name)
        if any(word.startswith("Global.mode=") for word in evidence.words):
            return f"give PaddleX -o Train.resume_path={os.path.join(path, _WEIGHTS)}"
        return command_of(evidence).with_flag("--resume_model", path).line()

    def _save_whole(self, save: Callable[..., None], values: object, path: Any, *args: Any, **kwargs: Any) -> None:
        """Stock writes over the best model in place. A kill then would leave a restart without one."""
        is_own_file = running_rescue() is self and isinstance(path, str)
        if not is_own_file or Path(path).parent.parent != Path(self._folder):
            save(values, path, *args, **kwargs)
            return
        folder, name = os.path.split(path)
        last_file = _OPTIMIZER if self._ema_model is None else _AVERAGES
        ends_checkpoint = (os.path.basename(folder), name) == (f"iter_{self._updated}", last_file)
        with scratch_in(self._folder, SILENT) as scratch:
            save(values, os.path.join(scratch, name), *args, **kwargs)
            if os.path.basename(folder) in _BEST_FOLDERS:
                self.note_best({key: float(value) for key, value in self._read(*_BEST_VARIABLES).items()})
            with self.saving(folder, self._updated) if ends_checkpoint else nullcontext():
                move_files(scratch, folder)
