"""PaddleOCR's rescue checkpoint, and its part in `run --restarts`.

Stock evaluates before it saves, so a failed evaluation needs a rescue too.
"""

from __future__ import annotations

import dis
import inspect
import os
import pickle
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from ...diagnose.reruns import with_options
from ...monitor.resuming import may_restart
from ...runtime import Patch
from ...runtime.loop import Loop
from ...runtime.rewiring import global_of
from ...runtime.setup import live_evidence
from ...terms import Phase
from ..frameworks.paddle.protocols import Layer, Optimizer
from ..shared.rescue import SILENT, Rescue, is_rescue_in, running_rescue, upcoming_resume_point
from ..shared.staging import move_files, scratch_in
from .run import ocr_run

__all__ = ["PATCHES", "OcrRescue"]

_PROGRESS = ("best_model_dict", "global_step")
_SET_ASIDE = (
    "_ema_train_state"  # how the names of the variables begin that keep the weights while the model has averages
)
_NOT_METRICS = ("start_epoch", "global_step", "is_float16")


class OcrRescue(Rescue):
    """For the call `train(**arguments)`. How far that has come is read from its local variables."""

    def __init__(self, train: Callable[..., Any], arguments: Mapping[str, Any], loop: Loop) -> None:
        super().__init__(loop, _folder(arguments["config"]))
        self.is_writing = False
        self.has_failed_in_evaluation = False
        self._train = train
        self._arguments = arguments
        self._progress: dict[str, Any] = {}
        self._set_aside: Any = None
        self.note_best(_metrics(arguments["pre_best_model_dict"]))

    def finished(self) -> int:
        return (ocr_run().epoch or 1) - 1

    def has_unsaved_steps(self, error: BaseException | None) -> bool:
        """Also keeps the variables that `write` needs, since a failed call's are cleared before that."""
        code = inspect.unwrap(self._train).__code__
        frames = traceback.walk_tb(error.__traceback__) if error else traceback.walk_stack(inspect.currentframe())
        for frame, _ in frames:
            if frame.f_code is code:
                variables = frame.f_locals
                self._progress = {key: variables[key] for key in _PROGRESS if key in variables}
                self._set_aside = variables.get(_last_set_aside(frame))
                if isinstance(variables, dict):  # before Python 3.13 it is a copy, which would keep the step's tensors
                    variables.clear()
        first_step = self._arguments["pre_best_model_dict"].get("global_step", 0)
        return bool(self._progress.get("global_step", first_step) != first_step)

    def write(self, path: str, error: BaseException | None) -> None:
        """With EMA, stock puts the averages in `.pdparams`, and the weights that it trains in `.pdema`."""
        import paddle

        arguments, progress, averages = self._arguments, dict(self._progress), None
        if ema := arguments.get("ema"):
            weights, averages = arguments["model"].state_dict(), ema.apply()
            # The model holds the averages while the trainer evaluates, exports or saves it.
            is_evaluating = self.has_failed_in_evaluation or ocr_run().phase is Phase.EVAL
            if self._set_aside and (is_evaluating or _are_equal(weights, averages)):
                weights = self._set_aside
            progress.update(ema=ema, train_state=weights)
        folder, prefix = os.path.split(path)
        self.is_writing = True
        try:
            global_of(self._train, "save_model")(
                arguments["model"],
                arguments["optimizer"],
                folder,
                SILENT,
                arguments["config"],
                prefix=prefix,
                epoch=self.finished(),
                **progress,
            )
        finally:
            self.is_writing = False
        if averages and os.path.exists(f"{path}.pdema"):
            paddle.save(averages, f"{path}.pdparams")

    def resume_command(self, path: str) -> str:
        return with_options(live_evidence("PaddleOCR"), {"Global.checkpoints": path}) or "run the same command."


def _folder(config: Mapping[str, Any]) -> str:
    return str(config["Global"].get("save_model_dir") or ".")


def _last_set_aside(frame: FrameType) -> str:
    """Of those variables, the one that is set nearest above the running line. The others hold older weights."""
    above = (one for one in dis.get_instructions(frame.f_code) if one.offset < frame.f_lasti)
    names = [str(one.argval) for one in above if one.opname == "STORE_FAST"]
    return next((name for name in reversed(names) if name.startswith(_SET_ASIDE)), "")


def _are_equal(weights: Mapping[str, Any], averages: Mapping[str, Any]) -> bool:
    return all(
        np.array_equal(value.numpy(), averages[key].astype(value.dtype).numpy()) for key, value in weights.items()
    )


def _metrics(best: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in best.items() if key not in _NOT_METRICS}


def _save_model(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Stock writes over `latest` and the best model in place. A kill then would leave a restart with neither."""
    rescue = running_rescue()
    is_trainers_own = isinstance(rescue, OcrRescue) and not rescue.is_writing and {"prefix", "epoch"} <= kwargs.keys()
    if not (rescue and is_trainers_own and may_restart()):
        stock(*args, **kwargs)
        return
    call = inspect.signature(stock).bind(*args, **kwargs)
    folder = call.arguments["model_path"]
    with scratch_in(folder, call.arguments["logger"]) as scratch:
        call.arguments["model_path"] = scratch
        stock(*call.args, **call.kwargs)
        if kwargs.get("is_best"):  # saved inside an epoch: a training resumed from it would skip the rest of that epoch
            rescue.note_best(_metrics(kwargs.get("best_model_dict", {})))
            move_files(scratch, folder)
        else:
            with rescue.saving(os.path.join(folder, kwargs["prefix"]), kwargs["epoch"]):
                move_files(scratch, folder)


def _load_model(
    stock: Callable[..., Any], config: Any, model: Layer, optimizer: Optimizer | None = None, *args: Any, **kwargs: Any
) -> Any:
    """In a restart, a training loads the checkpoint that `run` has chosen. Only a training has an optimizer."""
    if optimizer is None:
        return stock(config, model, optimizer, *args, **kwargs)
    if point := upcoming_resume_point(_folder(config)):
        config = {**config, "Global": {**config["Global"], "checkpoints": point.path}}
    loaded = stock(config, model, optimizer, *args, **kwargs)
    return {**loaded, **(point.best if point else _best_of_rescue(config))}


def _best_of_rescue(config: Mapping[str, Any]) -> dict[str, Any]:
    """Stock sets the best `acc` to 0 as it resumes, and would then save a worse recogniser over the best one."""
    path = str(config["Global"].get("checkpoints") or "").removesuffix(".pdparams")
    if not (is_rescue_in(_folder(config), path) and os.path.isfile(f"{path}.states")):
        return {}
    return _metrics(pickle.loads(Path(f"{path}.states").read_bytes()).get("best_model_dict", {}))


_MODULE, _PROTECTS = "ppocr.utils.save_load", "the checkpoints for --restarts"
PATCHES = [
    Patch(_MODULE, "save_model", "model optimizer model_path logger ...", _save_model, _PROTECTS),
    Patch(_MODULE, "load_model", "config model optimizer ...", _load_model, _PROTECTS),
]
