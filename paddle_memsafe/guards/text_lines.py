"""Keeps text recognition within a budget. Its inputs are lines of one height, padded to the widest of their batch.

The padding changes what is read. So a batch that does not fit runs in parts that keep the batch's width, and a line is
padded less or squeezed only if that width does not fit even for one line.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..log import log
from ..pricing import LINE_ATTENTION
from ..probes.budget import Allowance, MemorySource, allowance
from ..settings import Budget, Oversize
from ..sizes import format_bytes
from ..terms import DeviceKind, Refusal
from ..trainers.ppocr.costs import SERVER_DETECTOR
from .policy import allows_inexact, for_deployed
from .retry import Attempts, attempt
from .sharing import Gate

__all__ = ["NARROWEST", "LineBatch", "LineCost", "LineGuard"]

_Result = TypeVar("_Result")

NARROWEST = 320
"""The width that PaddleOCR pads the shortest line to."""
_FIRST_PROBE = 1600
_PROBE_GROWTH = 1.05  # a probe that is not this much wider than the last would tell little


class LineCost:
    """The memory of one recogniser, for one line.

    Past the widest line that was measured, it grows at least in step with the width. If the model has attention, it
    also grows with the square of the width. `of` allows for that, and so errs on the high side.
    """

    def __init__(self, height: int) -> None:
        self._assumed = float(SERVER_DETECTOR.cpu * height)  # for each column. No known recogniser takes more
        self._probes: list[tuple[int, int]] = []
        """Widths and their peak bytes, narrowest first."""
        self._can_be_measured = True

    @property
    def is_measured(self) -> bool:
        return bool(self._probes)

    def of(self, width: int) -> int:
        measured_width, per_column = self._nearest_probe(width)
        attention = min(LINE_ATTENTION, per_column / max(1, measured_width))  # at most all that was measured
        return int(per_column * width + attention * width * max(0, width - measured_width))

    def least(self, width: int) -> int:
        """The cost if the model has no attention."""
        return int(self._nearest_probe(width)[1] * width)

    def max_width(self, room: int) -> int:
        """The widest line that surely fits alone."""
        low, high = 0, max(1, room)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.of(middle) <= room else (low, middle)
        return low

    def measure(self, measure: Callable[[int], int | None]) -> None:
        """`measure(width)` gives the peak bytes for one blank line, or None. Only the first call does anything."""
        if self._can_be_measured and not self._probes:
            self._probe(measure, _FIRST_PROBE)

    def settle(self, measure: Callable[[int], int | None], width: int, room: int) -> None:
        """Measure ever wider lines that surely fit in `room`, while it is in doubt whether one of `width` does."""
        while self._probes and self.least(width) <= room < self.of(width):
            widest = self.max_width(room)
            if widest < _PROBE_GROWTH * self._probes[-1][0] or not self._probe(measure, widest):
                return

    def _probe(self, measure: Callable[[int], int | None], width: int) -> bool:
        success = attempt(functools.partial(measure, width))
        if success and success.result:
            self._probes = [*self._probes, (width, success.result)]  # a new list, since other threads read it
            return True
        self._can_be_measured = success is None  # with more memory it may be
        return False

    def _nearest_probe(self, width: int) -> tuple[int, float]:
        """The width and the bytes a column of the widest probe up to `width`, or else of the first."""
        probes = self._probes
        if not probes:
            return 0, self._assumed
        measured_width, peak = probes[max(0, bisect.bisect_left(probes, (width + 1, 0)) - 1)]
        return measured_width, peak / measured_width


@dataclass(frozen=True)
class LineBatch(Generic[_Result]):
    """The lines that stock code would give the network at once."""

    sample: str
    """Names the input in messages."""
    widths: Sequence[int]
    """Of each line at the network, if it ran by itself."""
    run: Callable[[range, int], list[_Result]]
    """`run(lines, width)` recognises those lines together, each padded or squeezed to that width."""
    measure: Callable[[int], int | None]
    """The peak bytes for one blank line of this width, or None."""
    note_adjustment: Callable[[str, bool], None] = field(default=lambda name, is_exact: None)
    """Is told what was done to make the batch fit."""
    is_deployed: bool = False
    """Then a line is padded less or squeezed only if the user has asked for an inexact way."""


class LineGuard:
    """Guards one recogniser, and remembers what it costs. Any thread may call `run`."""

    def __init__(self, height: int, memory: MemorySource, gate: Gate) -> None:
        self._cost = LineCost(height)
        self._memory = memory
        self._gate = gate

    def run(self, batch: LineBatch[_Result], mode: Oversize, budget: Budget) -> list[_Result]:
        """The results of `batch.run`, joined. Raises BudgetError if no way that `mode` allows fits."""
        lines, width = range(len(batch.widths)), max(batch.widths)
        if self._gate.is_held_by_this_thread:
            return batch.run(lines, width)
        allowed = allowance(self._memory, budget)
        needed, room = len(lines) * self._cost.of(width), min(allowed.bytes, allowed.limit.free)
        if needed <= room:
            with self._gate.shared(needed, room):
                if success := attempt(lambda: batch.run(lines, width)):
                    return success.result
        with self._gate.alone():
            if not allowed.can_just_try or self._gate.has_queue:  # otherwise only a failure makes that worth while
                self._cost.measure(batch.measure)
            return self._run_part(batch, lines, mode, budget)

    def _run_part(self, batch: LineBatch[_Result], lines: range, mode: Oversize, budget: Budget) -> list[_Result]:
        width = max(batch.widths)
        with Attempts() as attempts:
            allowed = self._allowance(len(lines) * self._cost.of(width), budget)
            if self._should_try(batch, len(lines), width, allowed):
                if success := attempts.run(lambda: batch.run(lines, width)):
                    return success.result
                self._memory.release_cache()
                self._cost.measure(batch.measure)
                attempts.raise_if_memory_was_ample(len(lines) * self._cost.of(width), self._memory.limit().free)
            if len(lines) == 1:
                return self._run_narrower(batch, lines, mode, budget, attempts)
        batch.note_adjustment("split", True)
        middle = len(lines) // 2
        return self._run_part(batch, lines[:middle], mode, budget) + self._run_part(batch, lines[middle:], mode, budget)

    def _allowance(self, needed: int, budget: Budget) -> Allowance:
        """If `needed` seems not to fit, what earlier calls have left behind is freed first."""
        allowed = allowance(self._memory, budget)
        if needed <= min(allowed.bytes, allowed.limit.free):
            return allowed
        self._memory.release_cache()
        return allowance(self._memory, budget)

    def _should_try(self, batch: LineBatch[_Result], count: int, width: int, allowed: Allowance) -> bool:
        cost = self._cost
        if allowed.can_just_try:
            return allowed.is_worth_trying(count * cost.least(width), is_settled=cost.is_measured)
        cost.settle(batch.measure, width, min(allowed.bytes, allowed.limit.free) // count)
        if count > 1:  # its halves read the same
            return count * cost.of(width) <= allowed.bytes
        return allowed.might_hold(cost.of(width), cost.is_measured)

    def _run_narrower(
        self, batch: LineBatch[_Result], line: range, mode: Oversize, budget: Budget, attempts: Attempts
    ) -> list[_Result]:
        """For a line that does not fit at the width of its batch."""
        allowed, padded_width, own_width = allowance(self._memory, budget), max(batch.widths), batch.widths[line[0]]
        needed = self._cost.of(padded_width)
        problem = (
            f"{batch.sample} has a text line that is {padded_width:,} px wide at the network. It needs an estimated "
            f"{format_bytes(needed)}{' on the GPU' if allowed.device is DeviceKind.GPU else ''}, "
            f"and the budget is {format_bytes(allowed.bytes)}"
        )
        is_explained = self._cost.is_measured and needed > min(allowed.bytes, allowed.limit.free)
        if not allows_inexact(mode):
            problem += f", and memsafe.oversize is {mode}"
            raise attempts.final_error(allowed.exceeded(problem, needed, Refusal.NOT_ALLOWED), is_explained)
        if batch.is_deployed and not allows_inexact(for_deployed(mode)):
            problem += "; set memsafe.oversize=cap to read it at a smaller width"
            raise attempts.final_error(allowed.exceeded(problem, needed, Refusal.NOTHING_FITS), is_explained)
        width = min(own_width, self._cost.max_width(allowed.bytes))
        if width == padded_width:  # which has just failed
            width //= 2
        while width >= min(NARROWEST, own_width):
            if success := attempts.run(functools.partial(batch.run, line, width)):
                batch.note_adjustment("squeezed" if width < own_width else "padded-less", False)
                if width < own_width:
                    log.warning(
                        f"{problem}. A line of {own_width:,} px was squeezed to {width:,} px, so its text may be wrong"
                    )
                else:
                    log.info(f"{problem}. A shorter line of its batch was padded less; that is not exact")
                return success.result
            width //= 2
        raise attempts.final_error(allowed.exceeded(problem, needed, Refusal.NOTHING_FITS), is_explained)
