"""The steps of a dry run, which are the same for every trainer. Each approaches its worst case from below."""

from __future__ import annotations

import gc
import math
import random
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ....diagnose.measurements import Curve, EvalCase, GuardedTrial, Point, Stage
from ....errors import BudgetError, MemSafeError
from ....guards.retry import attempt
from ....guards.sharing import BudgetGate
from ....probes.heap import heap_can_fragment, map_large_blocks
from ....runtime import current, settings
from ....runtime.batches import input_shape
from ....shortages import shortage_of
from ....sizes import MIB, format_bytes
from ....terms import DeviceKind
from ...frameworks.paddle.recompute import recompute_in
from . import Progress, finish
from .offloading import measure_offloading, offloading
from .steps import Steps, bytes_in
from .trials import GROWTH, Batches, Trials

__all__ = ["FIRST_PIXELS", "Evaluation", "Judge", "Session", "seed_everything", "spread_over"]

FIRST_PIXELS = 16_000  # of an evaluation that is approached from below. Stock pastes 100 masks that small in 122 MiB
_LARGEST_TO_FIND_A_SLOPE = 16  # a batch size
_SAMPLES_LOOKED_AT = 16  # of a data set whose sizes are not known
_NO_EVALUATION = "evaluation, since a training step ran out of memory"
_NO_OFFLOADING = "offloading, which acts only when the card itself is short, and the budget is less than the card"
_WITH_RECOMPUTE = ", with recompute"
_LONGEST_ERROR = 300  # characters
_ENOUGH_TO_EXTRAPOLATE = 400 * MIB  # of growth, after which a fixed cost no longer hides the slope
_ENOUGH_IF_STRAIGHT = 100 * MIB
_STRAIGHT = 0.02  # how far a point may be from the line through the two before it, as a share of the growth

Judge = Callable[[Callable[[], object]], "str | None"]
"""Runs an evaluation, and says why it does not fit. None if it does."""


@dataclass(frozen=True)
class Evaluation:
    case: EvalCase
    pixels: int
    """The pixels that its memory follows. 0 if it is known to be small, and can run at once."""
    run: Callable[[float], float]
    """Evaluates the sample as if it had about this share of those pixels, and returns the share that it took."""
    try_guarded: Callable[[Judge], GuardedTrial] | None = None
    """Evaluates it under the oversize guard. For models of which no table says whether they can run in bands."""


def spread_over(dataset: Sized) -> list[int]:
    """A few indices, from the first to the last."""
    return list(dict.fromkeys(np.linspace(0, len(dataset) - 1, _SAMPLES_LOOKED_AT).astype(int).tolist()))


def seed_everything() -> None:
    """So that the same command draws the same augmentations, and gives the same answer, each time."""
    import paddle

    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(0)


class Session:
    """Measures the training, then the evaluation, and ends the process."""

    _batches: Batches

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._found = steps.found
        self._model = steps.model
        self._device = steps.device
        self._tries_offloading = False

    @contextmanager
    def keeping_measurements(self) -> Iterator[None]:
        """An error in this block ends the process, and is reported with all that was measured before it."""
        found = self._found
        self._steps.begin(Stage.SAMPLES, "looking for the worst samples")
        try:
            yield
        except Exception as error:
            if shortage_of(error) and found.stage in (Stage.TRAINING, Stage.OFFLOADING, Stage.RECOMPUTING):
                if found.stage is Stage.TRAINING:
                    found.train.ran_out_at = max(1, self._steps.batch_size)
                found.not_examined.append(_NO_EVALUATION)
            else:
                found.failure = _in_one_line(error)
            finish(found)

    def run(self, batches: Batches, evaluations: Callable[[], Iterable[Evaluation]] | None) -> NoReturn:
        found, self._batches = self._found, batches
        current().state(Progress).is_measuring = True
        found.weights = sum(
            math.prod(value.shape) * value.element_size() for value in self._model.state_dict().values()
        )
        found.budget, found.budget_origin = self._device.budget()
        found.is_budget_automatic = self._device.is_budget_automatic
        found.is_budget_free_ram = found.device is DeviceKind.CPU and found.is_budget_automatic
        found.heap_can_fragment = heap_can_fragment()
        found.settings = settings()
        if found.recomputes:
            recompute_in(self._model)
        if found.device is DeviceKind.CPU:
            map_large_blocks()  # so that holes do not stop the measuring
            self._device.fail_before_the_kernel_kills()
        elif found.settings.is_on("offload"):
            self._tries_offloading = not self._device.is_budget_below_capacity
            if not self._tries_offloading:
                found.not_examined.append(_NO_OFFLOADING)
        with offloading(self._tries_offloading):  # without it, even one sample may not fit
            self._take_first_step()
        if found.device is DeviceKind.CPU:
            self._steps.run(self._measure_on_host(evaluations))
        else:
            with offloading(False):
                self._measure_on_card(evaluations)
        found.stage = Stage.DONE
        finish(found)

    def _take_first_step(self) -> None:
        found = self._found
        self._steps.begin(Stage.TRAINING, "taking a first step, in which the optimizer makes its state")
        batch = self._batches.worst(1)
        found.shape, found.sample_bytes = (input_shape(batch) or [1])[1:], bytes_in(batch)
        found.usual_sample_bytes = min(found.usual_sample_bytes or found.sample_bytes, found.sample_bytes)
        found.first_peak = self._steps.run(self._steps.step(batch, 1))
        gc.collect()  # the loop has ended, so its batch and its outputs are not taken for the optimizer's
        found.held = self._device.held()
        found.budget, found.budget_origin = self._device.budget()

    def _singles(self) -> Iterator[Any]:
        for name, batch in self._batches.singles().items() if self._found.batch_size == 1 else ():
            self._steps.begin(Stage.TRAINING, f"training on {name}, with no padding")
            yield batch

    @property
    def _might_need_recompute(self) -> bool:
        return self._found.batch_size > self._found.largest_batch_size and not self._found.recomputes

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        current().reporter.is_status_final = True
        with current().layers.scope({"recompute": True}):
            recompute_in(self._model)
            yield

    def _measure_on_card(self, evaluations: Callable[[], Iterable[Evaluation]] | None) -> None:
        found, trials = self._found, Trials(self._steps, self._batches)
        found.fragments = self._device.unseen_fragments(found.budget)
        trials.find_largest(found.train, Stage.TRAINING)
        peaks = [trials.try_as_in_an_epoch(batch, 1) for batch in self._singles()]
        found.single_peak = None if None in peaks else max(filter(None, peaks), default=None)
        if self._tries_offloading:
            measure_offloading(self._steps, self._batches, trials)
        if self._might_need_recompute:
            with self._recomputing():
                trials.find_largest(found.recomputed, Stage.RECOMPUTING, _WITH_RECOMPUTE)

        def step_and_evaluate() -> Generator[Any, None, None]:
            if evaluations:
                size = max(1, min(found.batch_size, found.largest_batch_size))
                self._steps.begin(Stage.EVALUATION, "taking the last step before an evaluation")
                self._steps.start_afresh()
                yield from self._steps.step(self._batches.usual(size), size)
            self._evaluate(evaluations)

        if found.train.points:
            self._steps.run(step_and_evaluate())
        elif found.offloaded and found.offloaded.largest:
            with offloading(True):
                self._steps.run(step_and_evaluate())
        else:
            found.not_examined.append(_NO_EVALUATION)

    def _measure_on_host(self, evaluations: Callable[[], Iterable[Evaluation]] | None) -> Generator[Any, None, None]:
        """Running out of RAM can get a process killed, so no batch is tried that is not expected to fit."""
        found, peaks = self._found, []
        yield from self._ascend(found.train, Stage.TRAINING)
        for batch in self._singles():
            peaks.append((yield from self._steps.step(batch, 1)))
        found.single_peak = max(peaks, default=None)
        if self._might_need_recompute:
            with self._recomputing():
                yield from self._ascend(found.recomputed, Stage.RECOMPUTING, _WITH_RECOMPUTE)
        self._evaluate(evaluations)

    def _ascend(self, curve: Curve, stage: Stage, remark: str = "") -> Iterator[Any]:
        """Hands out batches of ascending size, and adds their peaks to the curve."""
        size: int | None = 1
        while size:
            self._steps.batch_size = size
            self._steps.begin(stage, f"training on a batch of {size}{remark}")
            curve.add(Point(size, (yield from self._steps.step(self._batches.worst(size), size))))
            size = self._next_size(curve, size)

    def _next_size(self, curve: Curve, size: int) -> int | None:
        found, capacity = self._found, self._device.capacity()
        can_double = 2 * curve.at(size) - found.held <= capacity  # only the activations double
        if size == 1:  # a second point is always wanted
            return 2 if can_double else None
        following = min(found.batch_size, GROWTH * size, curve.largest_within(min(capacity, found.budget)))
        if following > size:
            return following
        # While the optimizer's own step sets the peak, the line is flat, and would promise that any batch fits.
        is_flat = curve.at(size + 1) - curve.at(size) < 2 * found.sample_bytes
        return 2 * size if is_flat and can_double and 2 * size <= _LARGEST_TO_FIND_A_SLOPE else None

    def _evaluate(self, evaluations: Callable[[], Iterable[Evaluation]] | None) -> None:
        import paddle

        found = self._found
        if evaluations is None:
            found.not_examined.append("evaluation, which this command does not run")
            return
        self._steps.begin(Stage.EVALUATION, "looking for the worst evaluation samples")
        self._model.eval()
        measured = []
        # Holding the gate keeps the oversize guard out. Bands could take minutes.
        with paddle.no_grad(), current().state(BudgetGate).alone():
            for evaluation in evaluations():
                case, ran_out = evaluation.case, not self._approach(evaluation)
                if ran_out and not (case.curve.points and case.peak > found.budget):  # the smaller sizes hid that
                    found.failure = "it ran out of memory"
                    finish(found)
                measured.append(evaluation)
                if not evaluation.try_guarded or case.peak <= found.budget:
                    found.evaluations.append(case)
        guarding: dict[str, Any] = {"enable": True, "oversize": "auto"}
        if not found.is_budget_automatic:  # the guard would spend all of it, on top of what training holds
            guarding["budget"] = f"{max(1, (found.budget - self._device.held()) // MIB)}MiB"
        for evaluation in measured:
            if evaluation.try_guarded and evaluation.case.peak > found.budget:
                self._steps.begin(Stage.EVALUATION, f"evaluating {evaluation.case.sample} under the guard")
                with current().layers.scope(guarding):
                    evaluation.case.trial = evaluation.try_guarded(self._why_it_fails)
                found.evaluations.append(evaluation.case)

    def _why_it_fails(self, evaluate: Callable[[], object]) -> str | None:
        def run() -> str | None:
            try:
                with self._steps.measuring() as peak:
                    evaluate()
            except BudgetError:
                return "it is refused, since no exact way fits"
            return f"it still takes {format_bytes(peak.bytes)}" if peak.bytes > self._found.budget else None

        success = attempt(run)
        return success.result if success else "it runs out of memory"

    def _approach(self, evaluation: Evaluation) -> bool:
        """Adds points to the case's curve. False if memory ran out."""
        curve, held, sample = evaluation.case.curve, self._device.held(), evaluation.case.sample
        share = min(1.0, FIRST_PIXELS / evaluation.pixels) if evaluation.pixels else 1.0
        while True:
            name = sample if isinstance(sample, str) else f"sample {sample}"
            self._steps.begin(
                Stage.EVALUATION, f"evaluating {name}" + (f" at {100 * share:.2g}% of the work" * (share < 1))
            )
            try:
                with self._steps.measuring() as peak:
                    success = attempt(lambda: evaluation.run(share))  # noqa: B023  (called at once)
            except Exception:
                if share == 1:
                    raise
                share = 1  # some models take only the size that their config names
                continue
            if success is None:
                return False
            point = Point(success.result, peak.bytes)
            if not curve.points or point.size > curve.points[-1].size:
                is_enough = _shows_the_slope(curve, point)
                curve.points.append(point)
                if is_enough or 4 * (peak.bytes - held) + held > self._device.capacity():
                    return True
            if max(share, point.size) >= 1:
                return True
            share = min(1.0, 4 * max(share, point.size))


def _in_one_line(error: Exception) -> str:
    if isinstance(error, MemSafeError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:_LONGEST_ERROR]
    return f"{type(error).__name__}: {text} ({place.filename}, line {place.lineno})"


def _shows_the_slope(earlier: Curve, point: Point) -> bool:
    if not earlier.points:
        return False
    growth = point.peak - earlier.points[0].peak
    is_straight = len(earlier.points) > 1 and abs(earlier.at(point.size) - point.peak) <= _STRAIGHT * growth
    return growth > (_ENOUGH_IF_STRAIGHT if is_straight else _ENOUGH_TO_EXTRAPOLATE)
