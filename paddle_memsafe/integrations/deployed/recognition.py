"""Runs a text recogniser within the budget."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ...guards.lines import LineCost
from ...guards.retry import attempt
from ...guards.sharing import BudgetGate
from ...log import log
from ...probes.budget import MemorySource, allowance
from ...runtime import current, settings
from ...settings import Oversize
from ...sizes import format_bytes
from ...terms import DeviceKind, Refusal
from .detection import input_name

__all__ = ["Recogniser"]

_Result = TypeVar("_Result")
_NARROWEST = 320  # the width that PaddleOCR pads the shortest line to


@dataclass(frozen=True)
class Recogniser:
    cost: LineCost
    memory: MemorySource
    measure: Callable[[int], int | None]
    """The peak bytes for one blank line of this width."""

    def budget_for(self, lines: int, width: int) -> int:
        """The budget now. The model is measured first, if that many lines of that width might not fit in it."""
        budget, gate = allowance(self.memory, settings().budget).bytes, current().state(BudgetGate)
        if self.cost.is_in_doubt(lines, width, budget):
            with gate.alone():
                self.cost.measure(self.measure)
        return budget

    def run(self, lines: range, width: int, run: Callable[[range, int], list[_Result]]) -> list[_Result]:
        """`run(lines, max_width)` recognises those lines together, squeezed to `max_width` if they are wider.

        A batch that does not fit runs in halves. A single line that does not is squeezed, or refused.
        """
        budget = self.budget_for(len(lines), width)
        needed = len(lines) * self.cost.of(width)
        if needed <= budget:
            with current().state(BudgetGate).shared(needed, budget):
                if success := attempt(lambda: run(lines, width)):
                    return success.result
        if len(lines) > 1:
            middle = len(lines) // 2
            return self.run(lines[:middle], width, run) + self.run(lines[middle:], width, run)
        with current().state(BudgetGate).alone():
            return self._run_long_line(lines, width, run)

    def _run_long_line(self, line: range, width: int, run: Callable[[range, int], list[_Result]]) -> list[_Result]:
        allowed, needed, mode = allowance(self.memory, settings().budget), self.cost.of(width), settings().oversize
        problem = (
            f"{input_name()} has a text line that is {width:,} px wide at the network. It needs an estimated "
            f"{format_bytes(needed)}{' on the GPU' if allowed.device is DeviceKind.GPU else ''}, "
            f"and the budget is {format_bytes(allowed.bytes)}"
        )
        may_squeeze = mode not in (Oversize.ERROR, Oversize.BAND)
        max_width = min(width, self.cost.max_width(allowed.bytes))  # other threads may have freed memory since
        while max_width == width or (may_squeeze and max_width >= _NARROWEST):
            if success := attempt(lambda: run(line, max_width)):  # noqa: B023  (called at once)
                if max_width < width:
                    log.warning(f"{problem}. It was squeezed to {max_width:,} px, so its text may be wrong")
                return success.result
            max_width //= 2
        if may_squeeze:
            raise allowed.exceeded(problem, needed, Refusal.NOTHING_FITS)
        raise allowed.exceeded(f"{problem}, and memsafe.oversize is {mode}", needed, Refusal.NOT_ALLOWED)
