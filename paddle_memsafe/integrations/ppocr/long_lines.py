"""A live recogniser, as in `infer_rec.py`, which keeps each line's proportions however long it is."""

from __future__ import annotations

import functools
from typing import Any

from ...guards.text_lines import LineBatch, LineGuard
from ...runtime import settings, when_on
from ..frameworks.paddle.measuring import current_gate, current_memory
from ..frameworks.paddle.networks import NetworkCall, intercept_evaluation, scaled_down
from ..frameworks.paddle.protocols import Layer
from ..shared.deployed.models import input_name

__all__ = ["guard_recogniser"]

_USUAL_WIDTH = 640  # no config that resizes every line to one size goes beyond this


def guard_recogniser(model: Layer) -> None:
    intercept_evaluation(model, functools.partial(_run_guarded, {}), when_on("oversize"))


def _run_guarded(guards_by_height: dict[int, LineGuard], call: NetworkCall) -> Any:
    height, width = call.size
    if call.image.shape[0] > 1 or width <= _USUAL_WIDTH:
        return call.run()

    def run(lines: range, max_width: int) -> list[Any]:
        return [call.run() if width <= max_width else call.run_on(scaled_down(call.image, (height, max_width)))]

    if height not in guards_by_height:
        guards_by_height[height] = LineGuard(height, current_memory(), current_gate())
    batch = LineBatch(input_name(), [width], run, lambda probe_width: call.measure((height, probe_width)))
    return guards_by_height[height].run(batch, settings().oversize, settings().budget)[0]
