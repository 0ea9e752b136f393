"""Runs an exported text detector within the budget. Only the modes `tile` and `cap` can change its output."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ....guards.oversize import Adjustment, Forward, Outcome
from ....guards.policy import asks_for_inexact, for_deployed
from ....guards.resize_limit import ALWAYS_ALLOWED, ResizeLimits
from ....guards.tiles import run_tiled
from ....log import log
from ....probes.budget import allowance
from ....probes.host import HostMemory
from ....runtime import settings
from ....runtime.service import service
from ....terms import Refusal
from ....trainers.ppocr.costs import SERVER_DETECTOR
from .exported import ExportedModel
from .predictors import Predictor, RunModel

__all__ = ["detect", "input_name", "limited_resize"]

_LARGE_PAGE = 1_000_000  # pixels. The tensors of such a page would be freed at the end of the call in any case


def input_name() -> str:
    sample = service().sample
    return "An image" if sample is None else str(sample)


def limited_resize(
    predictor: Predictor, run_model: RunModel, source: tuple[int, int], size: tuple[int, int]
) -> tuple[int, int] | None:
    """The size to use in place of `size`, if an image of `source` must not be enlarged that far. That is logged.

    A mode that promises the exact output raises BudgetError instead.
    """
    mode = settings().oversize
    if size[0] * size[1] <= ALWAYS_ALLOWED or not settings().is_on("oversize"):
        return None
    allowed, cost = predictor.guard.judge(
        lambda side: predictor.measure(run_model, 3, (side, side)), size[0] * size[1], settings().budget
    )
    limits = ResizeLimits(allowance(HostMemory()), allowed, SERVER_DETECTOR, cost=cost)
    limited = limits.limited_size(source, size, for_deployed(mode))
    if limited is None:
        return None
    problem = f"{input_name()} ({source[1]}x{source[0]}) would be resized to {size[1]}x{size[0]}"
    if not asks_for_inexact(mode):
        allowed, needed = limits.exceeded_by(size)
        if limits.can_keep(source, size):
            raise allowed.exceeded(f"{problem}, and memsafe.oversize is {mode}", needed, Refusal.NOT_ALLOWED)
        remedy = "set memsafe.oversize=cap to read it at a smaller size"
        raise allowed.exceeded(f"{problem}, which does not fit in memory; {remedy}", needed, Refusal.NOTHING_FITS)
    service().note_adjustment(Adjustment.CAPPED, is_exact=False)
    log.warning(f"{problem}, which does not fit in memory. It was capped at {limited[1]}x{limited[0]}")
    return limited


def detect(predictor: Predictor, run_model: RunModel, x: np.ndarray, is_stitchable: bool) -> Outcome[list[np.ndarray]]:
    """The detector's outputs for `x`. `is_stitchable`: each is a map of the input's size, as DB's is."""
    service().begin_step(x.shape)
    run = functools.partial(predictor.run, run_model)
    if not settings().is_on("oversize"):
        return Outcome(run(x))
    may_be_inexact = asks_for_inexact(settings().oversize)
    forward = Forward(
        sample=input_name(),
        batch=len(x),
        size=(x.shape[2], x.shape[3]),
        run=lambda: run(x),
        measure=lambda side: predictor.measure(run_model, x.shape[1], (side, side)),
        bands=_Bands(predictor, predictor.exported, x) if predictor.exported else None,
        run_tiled=functools.partial(_run_tiled, run, x) if may_be_inexact and is_stitchable else None,
        run_scaled=(lambda size: run(scaled_down(x, size))) if may_be_inexact else None,
    )
    predictor.prepare_to_fail(forward.pixels)
    outcome = predictor.guard.run(forward, settings().oversize, settings().budget)
    if outcome.adjustment is not Adjustment.NONE:
        service().note_adjustment(outcome.adjustment, is_exact=outcome.adjustment is Adjustment.BANDED)
        predictor.release()
    elif forward.pixels > _LARGE_PAGE:
        predictor.clear_tensors()  # post-processing and the recogniser need memory too
    if outcome.adjustment is Adjustment.BANDED:
        log.info(f"{forward} does not fit in memory, so it ran in bands, with the same output")
    elif outcome.adjustment is not Adjustment.NONE:
        log.info(f"{forward} does not fit in memory, so it was {outcome.adjustment}; that is not exact")
    return outcome


@dataclass(frozen=True)
class _Bands:
    predictor: Predictor
    model: ExportedModel
    x: np.ndarray

    def __call__(self, room: int) -> list[np.ndarray]:
        self.predictor.release()
        limit = HostMemory().limit()
        free_in_process = limit.free if limit.kind.is_per_process else None
        return self.predictor.run(lambda x: self.model.run(x, room, free_in_process), self.x)


def _run_tiled(run: RunModel, x: np.ndarray, max_pixels: int) -> list[np.ndarray]:
    def predict(rows: slice, columns: slice) -> dict[int, np.ndarray]:
        return dict(enumerate(run(np.ascontiguousarray(x[:, :, rows, columns]))))

    return list(run_tiled(predict, (x.shape[2], x.shape[3]), max_pixels).values())


def scaled_down(x: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """By area, so that thin strokes fade instead of dropping out."""
    import cv2

    return np.array([[cv2.resize(plane, size[::-1], interpolation=cv2.INTER_AREA) for plane in image] for image in x])
