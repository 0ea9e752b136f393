"""The `oversize` policy: a network never gets more pixels at once than fit the budget."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..costs import SERVER_DETECTOR
from ..errors import BudgetError
from ..log import log
from ..probes.budget import Allowance, MemorySource, allowance
from ..probes.readings import LimitKind
from ..settings import Budget, Oversize
from ..sizes import format_bytes
from ..terms import DeviceKind, Refusal, Term
from .cost import Cost, fit_cost
from .retry import RetryLimit, attempt
from .sharing import BudgetGate
from .tiles import SMALLEST_INPUT, capped_size

__all__ = ["Adjustment", "Forward", "Outcome", "OversizeGuard"]

_Output = TypeVar("_Output")

_WORST_CASE_COST = Cost(4 * SERVER_DETECTOR.cpu)  # an input that fits at this rate is not worth measuring
_HOST_SHARE = 0.7  # of an automatic budget, for a tile on a CPU: the loader is preparing the next photo meanwhile


class Adjustment(Term):
    """What was done to make an input fit."""

    NONE = "none"
    TILED = "tiled"
    CAPPED = "capped"


@dataclass(frozen=True)
class Forward(Generic[_Output]):
    """One call of a network on a batch of images, and the other ways in which it could be made."""

    sample: str
    """Names the input in messages."""
    batch: int
    size: tuple[int, int]
    """Height and width."""
    run: Callable[[], _Output]
    measure: Callable[[int], int | None]
    """The peak bytes for one blank square image of this side, or None if that cannot be measured."""
    run_tiled: Callable[[int], _Output] | None = None
    """Runs on tiles of at most this many pixels an image. None if the outputs cannot be stitched."""
    run_scaled: Callable[[tuple[int, int]], _Output] | None = None
    """Runs on the images scaled down to this height and width. None if the caller could not use the output."""

    @property
    def pixels(self) -> int:
        return self.batch * self.size[0] * self.size[1]

    def __str__(self) -> str:
        return f"{self.sample} ({self.size[1]}x{self.size[0]} at the network)"


@dataclass(frozen=True)
class Outcome(Generic[_Output]):
    output: _Output
    adjustment: Adjustment = Adjustment.NONE
    scale: tuple[float, float] | None = None
    """For a capped input: its new height and width, as shares of the old."""


class OversizeGuard:
    """Guards one network, and remembers what it costs. Any thread may call `run`.

    The guards of all networks on one device should be given the same `gate`.
    """

    def __init__(self, memory: MemorySource, gate: BudgetGate | None = None) -> None:
        self._memory = memory
        self._gate = gate or BudgetGate()
        self._cost: Cost | None = None
        self._measured_within = 0
        """The bytes that the probes were allowed."""
        self._retry_limit = RetryLimit()

    def run(self, forward: Forward[_Output], mode: Oversize, budget: Budget) -> Outcome[_Output]:
        """Run `forward` whole if it fits, and otherwise as `mode` says. Raises BudgetError if no allowed way fits.

        If memory runs out all the same, the call is repeated with half as many pixels at once.
        """
        if self._gate.is_held_by_this_thread:  # a guarded network inside another, whose cost includes this one's
            return Outcome(forward.run())
        allowed = allowance(self._memory, budget)
        ceiling = self._retry_limit.for_call(allowed.limit.free)
        needed = (self._cost or _WORST_CASE_COST).of(forward.pixels)
        has_failed = False
        if needed <= allowed.bytes and forward.pixels <= ceiling:
            with self._gate.shared(needed, allowed.bytes):
                success = attempt(forward.run)
            if success:
                self._retry_limit.succeeded(forward.pixels)
                return Outcome(success.result)
            has_failed = True
        with self._gate.alone():
            return self._run_alone(forward, mode, budget, ceiling, has_failed)

    def _run_alone(
        self, forward: Forward[_Output], mode: Oversize, budget: Budget, ceiling: float, has_failed: bool
    ) -> Outcome[_Output]:
        """`ceiling` is the limit in pixels from earlier failures. `has_failed`: this call has run out of memory."""
        fewest_pixels = self._fewest_pixels(forward, mode)
        failed_pixels = forward.pixels if has_failed else None
        max_pixels = max(ceiling, fewest_pixels)  # an earlier failure alone never refuses an input
        while True:
            if failed_pixels:
                self._memory.release_cache()
            allowed = allowance(self._memory, budget)
            cost = self._known_cost(forward, allowed)
            if failed_pixels:
                log.warning(f"{forward} ran out of memory at {failed_pixels:,} pixels at once")
                self._retry_limit.failed(failed_pixels, cost.of(failed_pixels), allowed.limit.free)
                max_pixels = max(failed_pixels // 2, fewest_pixels) if failed_pixels > fewest_pixels else 0
            pixels = int(min(forward.pixels, cost.pixels_within(allowed.bytes), max_pixels))
            if pixels < fewest_pixels:
                self._retry_limit.reset()
                raise self._refusal(forward, mode, allowed, cost, failed_pixels)
            if pixels < forward.pixels and allowed.device is DeviceKind.CPU and not budget.size:
                pixels = max(fewest_pixels, int(pixels * _HOST_SHARE))
            if success := attempt(functools.partial(self._run_within, forward, mode, pixels)):
                self._retry_limit.succeeded(pixels)
                return success.result
            failed_pixels = pixels

    def _known_cost(self, forward: Forward[_Output], allowed: Allowance) -> Cost:
        """Measure once. A cautious figure is measured again when there is much more room for probes."""
        room = min(allowed.bytes, allowed.limit.free)
        if self._cost is None or (self._cost.is_cautious and room > 2 * self._measured_within):
            self._cost, self._measured_within = self._measure(forward, allowed, room), room
        return self._cost

    def _measure(self, forward: Forward[_Output], allowed: Allowance, room: int) -> Cost:
        """If the network cannot be measured, it is taken to be the heaviest known."""

        def measure(side: int) -> int | None:
            success = attempt(functools.partial(forward.measure, side))
            return success.result if success else None

        cost = fit_cost(measure, room)
        is_unknown_device = allowed.limit.kind is LimitKind.ASSUMED_CARD  # whose convolutions may work as a CPU's do
        heaviest = SERVER_DETECTOR.per_pixel(DeviceKind.CPU if is_unknown_device else allowed.device)
        return cost or Cost(heaviest, is_cautious=True)

    @staticmethod
    def _fewest_pixels(forward: Forward[_Output], mode: Oversize) -> int:
        """The least that must fit at once."""
        can_adjust = forward.run_scaled or (forward.run_tiled and mode is Oversize.TILE)
        if mode is Oversize.ERROR or not can_adjust:
            return forward.pixels
        return min(forward.pixels, forward.batch * SMALLEST_INPUT)

    @staticmethod
    def _run_within(forward: Forward[_Output], mode: Oversize, pixels: int) -> Outcome[_Output]:
        if pixels >= forward.pixels:
            return Outcome(forward.run())
        if mode is Oversize.TILE and forward.run_tiled:
            return Outcome(forward.run_tiled(pixels // forward.batch), Adjustment.TILED)
        assert forward.run_scaled, "otherwise `_fewest_pixels` asks for the whole input"
        height, width = capped_size(forward.size, pixels // forward.batch)
        scale = height / forward.size[0], width / forward.size[1]
        return Outcome(forward.run_scaled((height, width)), Adjustment.CAPPED, scale)

    @staticmethod
    def _refusal(
        forward: Forward[_Output], mode: Oversize, allowed: Allowance, cost: Cost, failed_pixels: int | None
    ) -> BudgetError:
        needed = cost.of(forward.pixels)
        where = " on the GPU" if allowed.device is DeviceKind.GPU else ""
        estimate = f"needs an estimated {format_bytes(needed)}{where}"
        budget = f"the budget is {format_bytes(allowed.bytes)}"
        if failed_pixels:
            problem = (
                f"{forward} ran out of memory. It {estimate}, {budget} and {format_bytes(allowed.limit.free)} is free"
            )
        else:
            problem = f"{forward} {estimate}, and {budget}"
        if mode is Oversize.ERROR:
            return allowed.exceeded(f"{problem}; set memsafe.oversize=tile", needed, Refusal.NOT_ALLOWED)
        return allowed.exceeded(f"{problem}; not even a 128x128 tile fits", needed, Refusal.NOTHING_FITS)
