"""Runs an exported text detector within the budget. Only the modes `tile` and `cap` can change its output."""

from __future__ import annotations

import functools

import numpy as np

from ....guards.oversize import Adjustment, Outcome
from ....guards.policy import asks_for_inexact, for_deployed
from ....guards.resize_limit import ALWAYS_ALLOWED, ResizeLimits
from ....guards.tiles import run_tiled
from ....log import log
from ....probes.budget import allowance
from ....probes.host import HostMemory
from ....runtime import settings
from ....runtime.service import service
from ....sizes import format_bytes
from ....terms import Refusal
from ....trainers.ppocr.costs import SERVER_DETECTOR
from .models import input_name, run_guarded
from .predictors import Predictor, RunModel
from .queues import busy_if_others_are_the_cause

__all__ = ["detect", "limited_resize"]


def limited_resize(
    predictor: Predictor, run_model: RunModel, source: tuple[int, int], size: tuple[int, int], preparing: int
) -> tuple[int, int] | None:
    """The size to use in place of `size`, if an image of `source` must not be enlarged that far. That is logged.

    A mode that promises the exact output raises BudgetError instead. `preparing` is the bytes that each pixel of `size`
    takes before the network runs, for the whole batch.
    """
    mode = settings().oversize
    if size[0] * size[1] <= ALWAYS_ALLOWED or not settings().is_on("oversize"):
        return None
    allowed, cost = predictor.guard.judge(
        lambda side: predictor.measure(run_model, 3, (side, side)), size[0] * size[1], settings().budget
    )
    limits = ResizeLimits(allowance(HostMemory()), allowed, SERVER_DETECTOR, cost=cost, preparing=preparing)
    limited = limits.limited_size(source, size, for_deployed(mode))
    if limited is None:
        return None
    problem = f"{input_name()} ({source[1]}x{source[0]}) would be resized to {size[1]}x{size[0]}"
    if not asks_for_inexact(mode):
        allowed, needed = limits.exceeded_by(size)
        with busy_if_others_are_the_cause():
            if limits.can_keep(source, size):
                raise allowed.exceeded(f"{problem}, and memsafe.oversize is {mode}", needed, Refusal.NOT_ALLOWED)
            message = (
                f"{problem}. Preparing that would take {format_bytes(needed)}, and {format_bytes(allowed.bytes)} "
                "is available. The setting oversize=cap would read it at a smaller size"
            )
            raise allowed.exceeded(message, needed, Refusal.NOTHING_FITS)
    service().note_adjustment(Adjustment.CAPPED, is_exact=False)
    log.warning(f"{problem}, which does not fit in memory. It was capped at {limited[1]}x{limited[0]}")
    return limited


def detect(predictor: Predictor, run_model: RunModel, x: np.ndarray, is_stitchable: bool) -> Outcome[list[np.ndarray]]:
    """The detector's outputs for `x`. `is_stitchable`: each is a map of the input's size, as DB's is."""
    predictor.pricing.expect_any_size()
    run = functools.partial(predictor.run, run_model)
    run_tiled = functools.partial(_run_tiled, run, x) if is_stitchable else None
    return run_guarded(predictor, run_model, [x], run_tiled, lambda size: run(scaled_down(x, size)))


def _run_tiled(run: RunModel, x: np.ndarray, max_pixels: int) -> list[np.ndarray]:
    def predict(rows: slice, columns: slice) -> dict[int, np.ndarray]:
        return dict(enumerate(run(np.ascontiguousarray(x[:, :, rows, columns]))))

    return list(run_tiled(predict, (x.shape[2], x.shape[3]), max_pixels).values())


def scaled_down(x: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """By area, so that thin strokes fade instead of dropping out."""
    import cv2

    return np.array([[cv2.resize(plane, size[::-1], interpolation=cv2.INTER_AREA) for plane in image] for image in x])
