"""The guard of an exported model of any kind. A call gives stock's output, or raises BudgetError."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ....guards.oversize import Adjustment, Forward, Outcome
from ....guards.policy import asks_for_inexact, exact_only
from ....guards.retry import attempt
from ....log import log
from ....probes.budget import allowance
from ....probes.heap import trim_heap
from ....runtime import settings
from ....runtime.service import service
from ....settings import Budget
from ....sizes import MIB
from .parts import Parts
from .predictors import Predictor, RunModel

__all__ = ["input_name", "run_guarded"]

_LARGE_PAGE = 1_000_000  # pixels. The tensors of such a page would be freed at the end of the call in any case
_SLIGHT = 32 * MIB  # such a call, a classifier's for example, fits in the headroom, and takes less time than queueing
_Outputs = list[np.ndarray]


def input_name() -> str:
    sample = service().sample
    return "An image" if sample is None else str(sample)


def run_guarded(
    predictor: Predictor,
    run_model: RunModel,
    inputs: Sequence[np.ndarray],
    run_tiled: Callable[[int], _Outputs] | None = None,
    run_scaled: Callable[[tuple[int, int]], _Outputs] | None = None,
) -> Outcome[_Outputs]:
    """`inputs` are in the order of their names. The inexact ways of `Forward` are used only if the user asks for them."""
    largest = max(inputs, key=np.size)
    service().begin_step(largest.shape)
    run, values = functools.partial(predictor.run, run_model, *inputs), settings()
    if not values.is_on("oversize"):
        return Outcome(run())
    mode, pricing = values.oversize, predictor.pricing
    if not asks_for_inexact(mode):
        run_tiled = run_scaled = None
    elif not run_scaled:
        mode = exact_only(mode)

    is_batch = all(each.ndim and len(each) == len(largest) > 0 for each in inputs)
    batch, sample = (len(largest), [each[:1] for each in inputs]) if is_batch else (1, inputs)
    size = (largest.shape[2], largest.shape[3]) if largest.ndim == 4 else (1, largest.size // batch)
    pixels = pricing.priced_pixels(size[0] * size[1], predictor.guard.cost)
    assumed = pricing.assumed(sample, pixels)
    is_slight = not pricing.takes_any_size and batch * pixels * assumed.cpu <= _SLIGHT and values.budget == Budget()
    if is_slight and (success := attempt(run)):
        return Outcome(success.result)
    parts = Parts(predictor, run_model, inputs, batch, pixels)
    peak_of = functools.partial(predictor.peak_of, run_model)
    forward = Forward(
        sample=input_name(),
        batch=batch if pricing.takes_any_size else 1,
        size=size,
        run=run,
        measure=pricing.measure(peak_of, sample, pixels, lambda: allowance(predictor.memory, values.budget)),
        assumed=assumed,
        bands=parts if predictor.exported else None,
        run_tiled=run_tiled,
        run_scaled=run_scaled,
        least_pixels=batch * pixels,
        may_risk_a_kill=False,
    )
    predictor.prepare_to_fail(forward.pixels)
    outcome = predictor.guard.run(forward, mode, values.budget)
    if outcome.adjustment is not Adjustment.NONE:
        predictor.release()
        trim_heap()  # post-processing makes whole maps, which cannot use the small blocks that the parts have freed
        _tell_of(forward, outcome.adjustment, parts)
    elif forward.pixels > _LARGE_PAGE:
        predictor.clear_tensors()  # post-processing and the next model need memory too
    return outcome


def _tell_of(forward: Forward[_Outputs], adjustment: Adjustment, parts: Parts) -> None:
    problem = f"{forward} does not fit in {'memory' if settings().budget == Budget() else 'the budget'}"
    if adjustment is not Adjustment.BANDED:
        service().note_adjustment(adjustment, is_exact=False)
        log.info(f"{problem}, so it was {adjustment}; that is not exact")
    elif parts.is_banded:
        service().note_adjustment(adjustment, is_exact=True)
        log.info(f"{problem}, so it ran in bands, with the same output")
    else:
        service().note_adjustment("split", is_exact=True)
        log.info(f"{problem} with its whole batch, which ran in parts, with the same output")
