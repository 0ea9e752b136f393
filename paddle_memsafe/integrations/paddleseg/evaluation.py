"""Watches PaddleSeg's `evaluate` and `predict`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime import Patch, when_on
from ...terms import Phase
from ...trainers.paddleseg import TRAINER
from ...trainers.paddleseg.programs import noted_config
from ..shared.tally import Tally
from ..shared.trainer_loops import loop_for
from .run import arguments_of, seg_run, watching

__all__ = ["PATCHES"]


def _watched(phase: Phase, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments, run = arguments_of(stock, args, kwargs), seg_run()
    run.tally = Tally()
    with watching(phase, arguments["model"], arguments.get("save_dir"), noted_config({"test_config": arguments})):
        result = stock(*args, **kwargs)
    if run.tally.has_events:
        run.tally.log("paddleseg")
    return result


def _evaluate(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _watched(Phase.EVAL, stock, args, kwargs)


def _predict(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _watched(Phase.PREDICT, stock, args, kwargs)


def _preprocess(stock: Callable[..., Any], im_path: object, *args: Any, **kwargs: Any) -> Any:
    """`predict` has no loader. It reads each image here."""
    if seg_run().phase is Phase.PREDICT:
        loop_for(TRAINER).step(Phase.PREDICT, im_path if isinstance(im_path, str) else None)
    return stock(im_path, *args, **kwargs)


_RECORD, _IS_ON = "the record of the run", when_on("enable")
PATCHES = [
    Patch("paddleseg.core.val", "evaluate", "model eval_dataset ...", _evaluate, _RECORD, _IS_ON, is_entry_point=True),
    Patch("paddleseg.core.predict", "predict", "model model_path ...", _predict, _RECORD, _IS_ON, is_entry_point=True),
    Patch("paddleseg.core.predict", "preprocess", "im_path ...", _preprocess, "the names of predicted images", _IS_ON),
]
