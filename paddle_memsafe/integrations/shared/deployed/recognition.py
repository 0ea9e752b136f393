"""Runs an exported text recogniser within the budget. Only the modes `tile` and `cap` can change its output.

Its attention makes a line's cost grow faster than its pixels, so its predictor prices it with a `LineGuard`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ....guards.text_lines import LineBatch
from ....runtime import settings
from ....runtime.service import service
from .models import input_name
from .predictors import Predictor, RunModel

__all__ = ["recognise"]

_Result = TypeVar("_Result")


def recognise(
    predictor: Predictor,
    run_model: RunModel,
    line_shape: tuple[int, int],
    widths: Sequence[int],
    run: Callable[[range, int], list[_Result]],
) -> list[_Result]:
    """One of stock's batches. `line_shape` is channels and height; `widths` and `run` are those of `LineBatch`."""
    channels, height = line_shape

    def measure(width: int) -> int | None:
        return predictor.measure(run_model, channels, (height, width))

    batch = LineBatch(input_name(), widths, run, measure, service().note_adjustment, is_deployed=True)
    return predictor.line_guard(height).run(batch, settings().oversize, settings().budget)
