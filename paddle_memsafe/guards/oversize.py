"""Guards a network: an input runs whole if it can, and otherwise in the most exact way that fits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ..errors import BudgetError
from ..log import log
from ..pricing import NetworkCosts
from ..probes.budget import Allowance, MemorySource, allowance
from ..probes.heap import trim_heap
from ..probes.readings import LimitKind
from ..settings import Budget, Oversize
from ..sizes import format_bytes
from ..terms import DeviceKind, Guard, Refusal, Term
from ..trainers.ppocr.costs import SERVER_DETECTOR
from .bands import BandsDoNotFit
from .measured_cost import Cost, Measure, Probe, fit_cost
from .policy import allows_bands, allows_inexact, asks_for_scaling
from .retry import Attempts, KnownFailure, attempt
from .sharing import BudgetGate, Gate
from .tiles import SMALLEST_INPUT, capped_size

__all__ = ["Adjustment", "Bands", "Forward", "Outcome", "OversizeGuard"]

_Output = TypeVar("_Output")

_WORST_CASE = 3  # an input that fits at this many times the assumed cost runs without measuring
_HOST_SHARE = 0.7  # of an automatic budget on a CPU, for an input in parts: a loader prepares the next one meanwhile


class Adjustment(Term):
    """What was done to make an input fit."""

    NONE = "none"
    BANDED = "banded"
    """Like `NONE`, this gives the exact output."""
    TILED = "tiled"
    CAPPED = "capped"


class Bands(Protocol):
    """The exact way to make a call in less memory."""

    def __call__(self, room: int, /) -> Any:
        """The call's output, using at most `room` bytes. Raises BandsDoNotFit."""


@dataclass(frozen=True)
class Forward(Generic[_Output]):
    """One call of a network on a batch of images, and the other ways in which it could be made."""

    sample: str
    """Names the input in messages."""
    batch: int
    size: tuple[int, int]
    """Height and width."""
    run: Callable[[], _Output]
    measure: Measure
    """The peak bytes for one blank square image of this side, or None if that cannot be measured."""
    assumed: NetworkCosts = SERVER_DETECTOR
    """The heaviest known network of this kind. It decides whether this one must be measured.

    If this one cannot be measured, it stands in against a budget that the user gave."""
    bands: Bands | None = None
    run_tiled: Callable[[int], _Output] | None = None
    """Runs on tiles of at most this many pixels an image. None if the outputs cannot be stitched."""
    run_scaled: Callable[[tuple[int, int]], _Output] | None = None
    """Runs on the images scaled down to this height and width. None if the caller could not use the output."""

    least_pixels: int = 0
    """For a call whose output is enlarged beyond its input. It is priced as if the input had this many pixels."""
    may_risk_a_kill: bool = True
    """Whether a network that could not be measured runs whole as a last try, even under a limit that kills."""

    @property
    def pixels(self) -> int:
        return max(self.batch * self.size[0] * self.size[1], self.least_pixels)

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

    The guards of all networks on one device should be given the same `gate`. `on_adjusted` hears of each input that was
    made to fit: how, and the bytes that this saved.
    """

    def __init__(
        self,
        memory: MemorySource,
        gate: Gate | None = None,
        on_adjusted: Callable[[Guard, int], None] | None = None,
    ) -> None:
        self._on_adjusted = on_adjusted
        self._memory = memory
        self._gate: Gate = gate or BudgetGate()
        self._cost: Cost | None = None
        self._measured_within = 0
        """The bytes that the probes were allowed."""
        self._has_probed_to_the_limit = False
        """Whether larger probes were wanted, and did not fit."""
        self._known_failure = KnownFailure()
        self._failed_alone = math.inf
        """The fewest pixels that have failed with no other call running, until as many succeed."""

    @property
    def cost(self) -> Cost | None:
        """None until a call has needed it."""
        return self._cost

    def run(self, forward: Forward[_Output], mode: Oversize, budget: Budget) -> Outcome[_Output]:
        """Run `forward` whole if it fits, and otherwise as `mode` says. Raises BudgetError if no allowed way fits.

        With an automatic budget, "fits" means that stock code could finish it. If memory runs out, the call is repeated
        with half as many pixels at once. An error that the input's size does not explain is raised as it is.
        """
        if self._gate.is_held_by_this_thread:  # a guarded network inside another, whose cost includes this one's
            return Outcome(forward.run())
        allowed = allowance(self._memory, budget)
        needed = (self._cost or _assumed_cost(forward.assumed, allowed)).of(forward.pixels)
        room = min(allowed.bytes, allowed.limit.free)
        if needed * (1 if self._cost else _WORST_CASE) <= room and forward.pixels < self._failed_alone:
            with self._gate.shared(needed, room):
                success = attempt(forward.run)
            if success:
                return Outcome(success.result)
            self._memory.release_cache()  # other threads may have been the cause, so it is tried whole again
        with self._gate.alone(), Attempts() as attempts:
            return self._run_alone(forward, mode, budget, attempts)

    def judge(
        self, measure: Measure, pixels: int, budget: Budget, assumed: NetworkCosts = SERVER_DETECTOR
    ) -> tuple[Allowance, Cost | None]:
        """What is allowed and what the network costs, for an image that has not been made yet. See `Forward`.

        Where an input can just be tried, the network is not measured for this, and its cost may be None.
        """
        allowed = allowance(self._memory, budget)
        if allowed.can_just_try:
            return allowed, self._cost
        with self._gate.alone():
            return self._judge(measure, 1, pixels, budget, assumed)

    def _run_alone(
        self, forward: Forward[_Output], mode: Oversize, budget: Budget, attempts: Attempts
    ) -> Outcome[_Output]:
        """Work is counted in pixels at once. Bands may use the memory that so many pixels would take whole."""
        has_failed = False
        if self._cost is None and allowance(self._memory, budget).can_just_try:
            # Probes leave holes in the heap, which could be all that an input lacks. So they come after the first try.
            if first := attempts.run(forward.run):
                if self._gate.has_queue:  # with a known cost, calls can run side by side
                    self._judge(forward.measure, forward.batch, forward.pixels, budget, forward.assumed)
                return Outcome(first.result)
            has_failed = True
            self._memory.release_cache()
        allowed, cost = self._judge(forward.measure, forward.batch, forward.pixels, budget, forward.assumed)
        needed, smallest = cost.of(forward.pixels), forward.batch * SMALLEST_INPUT
        bands = _BandTries(forward.bands) if forward.bands and allows_bands(mode) else None
        failed = self._known_failure.size_that_fails(allowed.limit.free)
        if has_failed:
            failed = self._note_failure(forward, forward.pixels, cost, allowed, attempts)
        elif failed and failed > forward.pixels:
            failed = None
        while True:
            pixels = cost.pixels_within(allowed.bytes)
            is_whole_due = not failed and allowed.is_worth_trying(needed, is_settled=not cost.is_cautious)
            if is_whole_due or (allowed.can_just_try and pixels < smallest):  # only real failures end the tries
                pixels = forward.pixels
            if failed:
                pixels = min(pixels, max(failed // 2, smallest) if failed > smallest else 0)
            share = _HOST_SHARE if allowed.device is DeviceKind.CPU and not budget.size else 1
            success = attempts.run(functools.partial(_exact_way, forward, bands, cost, pixels, share))
            if success and not success.result and not failed and _is_last_try_due(forward, allowed, cost):
                pixels = forward.pixels
                success = attempts.run(lambda: Outcome(forward.run()))
            if success and not success.result and failed and pixels and bands:
                success = attempts.run(functools.partial(bands.run_in_the_least, allowed.bytes))
            if success and not success.result:
                success = attempts.run(functools.partial(_inexact_way, forward, mode, pixels, share))
            if success and success.result:
                if min(pixels, forward.pixels) >= self._failed_alone:
                    self._failed_alone = math.inf
                if self._on_adjusted and success.result.adjustment is not Adjustment.NONE:
                    self._on_adjusted(Guard(success.result.adjustment), needed - cost.of(pixels))
                return success.result
            if success:
                is_explained = cost.is_measured and needed > min(allowed.bytes, allowed.limit.free)
                raise attempts.final_error(_refusal(forward, mode, allowed, cost, bands, bool(failed)), is_explained)
            self._memory.release_cache()
            allowed = allowance(self._memory, budget)
            failed = self._note_failure(forward, min(pixels, forward.pixels), cost, allowed, attempts)

    def _note_failure(
        self, forward: Forward[_Output], pixels: int, cost: Cost, allowed: Allowance, attempts: Attempts
    ) -> int:
        """The last try, with `pixels` at once, has failed. Returns `pixels`, unless memory cannot have been the cause."""
        attempts.raise_if_memory_was_ample(cost.of(forward.pixels), allowed.limit.free)
        log.warning(f"{forward} ran out of memory at {pixels:,} pixels at once")
        self._failed_alone = min(self._failed_alone, pixels)
        if not cost.is_cautious and cost.of(pixels) > allowed.limit.free:
            self._known_failure.note(pixels, allowed.limit.free)
        return pixels

    def _judge(
        self, measure: Measure, batch: int, pixels: int, budget: Budget, assumed: NetworkCosts
    ) -> tuple[Allowance, Cost]:
        """Measure once. A cautious figure is measured again with much more room, or if it alone rejects an input."""

        def measure_safely(side: int) -> Probe | int | None:
            success = attempt(functools.partial(measure, side))
            return success.result if success else None

        allowed, cost = allowance(self._memory, budget), self._cost
        room = min(allowed.bytes, allowed.limit.free) // batch
        in_doubt = 0 if allowed.can_just_try else pixels // batch
        if cost is None or (cost.is_cautious and self._could_learn_more(cost, room, in_doubt)):
            cost = self._cost = fit_cost(measure_safely, room, in_doubt) or _assumed_cost(assumed, allowed)
            self._measured_within, self._has_probed_to_the_limit = room, cost.of(in_doubt) > room
        if cost.of(pixels) > min(allowed.bytes, allowed.limit.free):  # what earlier calls have left counts as free
            self._memory.release_cache()
            if allowed.device is DeviceKind.CPU:
                trim_heap()
            allowed = allowance(self._memory, budget)
        return allowed, cost

    def _could_learn_more(self, cost: Cost, room: int, in_doubt: int) -> bool:
        is_new_doubt = cost.is_measured and cost.of(in_doubt) > room and not self._has_probed_to_the_limit
        return is_new_doubt or room > 2 * self._measured_within


class _BandTries:
    """Remembers what the bands of one call have said that they need."""

    def __init__(self, bands: Bands) -> None:
        self._bands = bands
        self.needed: int | None = None
        self.is_impossible = False
        self._has_tried_the_least = False

    def run(self, room: int) -> Any:
        if self.is_impossible or room < (self.needed or 0):
            raise BandsDoNotFit(self.needed)
        try:
            return self._bands(room)
        except BandsDoNotFit as error:
            self.needed, self.is_impossible = error.needed, error.needed is None
            raise

    def run_in_the_least(self, most: int) -> Outcome[Any] | None:
        """Halving after a failure can pass below what the bands need, though that much is free. This is tried once."""
        if self._has_tried_the_least:
            return None
        self._has_tried_the_least, room = True, 0
        while self.needed and room < self.needed <= most:
            room = self.needed
            with suppress(BandsDoNotFit):
                return Outcome(self.run(room), Adjustment.BANDED)
        return None


def _assumed_cost(assumed: NetworkCosts, allowed: Allowance) -> Cost:
    is_unknown_device = allowed.limit.kind is LimitKind.ASSUMED_CARD  # whose convolutions may work as a CPU's do
    per_pixel = assumed.per_pixel(DeviceKind.CPU if is_unknown_device else allowed.device)
    return Cost(per_pixel, is_cautious=True, is_measured=False)


def _is_last_try_due(forward: Forward[_Output], allowed: Allowance, cost: Cost) -> bool:
    is_binding = cost.is_measured or not (forward.may_risk_a_kill or allowed.can_just_try)
    return allowed.might_hold(cost.of(forward.pixels), is_binding)


def _exact_way(
    forward: Forward[_Output], bands: _BandTries | None, cost: Cost, pixels: int, share: float
) -> Outcome[_Output] | None:
    """Run whole or in bands, with `pixels` at once. None if neither fits.

    An input that runs in parts should use only `share` of `pixels`. Bands take the rest too, sooner than give up.
    """
    if pixels >= forward.pixels:
        return Outcome(forward.run())
    if pixels and bands:
        for room in sorted({cost.of(int(pixels * share)), cost.of(pixels)}):
            with suppress(BandsDoNotFit):
                return Outcome(bands.run(room), Adjustment.BANDED)
    return None


def _inexact_way(forward: Forward[_Output], mode: Oversize, pixels: int, share: float) -> Outcome[_Output] | None:
    """Run in tiles or scaled down. None if `mode` allows neither, or neither fits."""
    if pixels < forward.batch * SMALLEST_INPUT or not allows_inexact(mode):
        return None
    per_image = max(SMALLEST_INPUT, int(pixels * share) // forward.batch)
    if forward.run_tiled and not asks_for_scaling(mode):
        return Outcome(forward.run_tiled(per_image), Adjustment.TILED)
    if forward.run_scaled:
        height, width = capped_size(forward.size, per_image)
        scale = height / forward.size[0], width / forward.size[1]
        return Outcome(forward.run_scaled((height, width)), Adjustment.CAPPED, scale)
    return None


def _refusal(
    forward: Forward[_Output],
    mode: Oversize,
    allowed: Allowance,
    cost: Cost,
    bands: _BandTries | None,
    has_failed: bool,
) -> BudgetError:
    needed = cost.of(forward.pixels)
    estimate = f"an estimated {format_bytes(needed)}{' on the GPU' if allowed.device is DeviceKind.GPU else ''}"
    if bands and bands.needed:
        needed = min(needed, bands.needed)
        estimate += f" whole, or at least {format_bytes(needed)} in bands"
    elif (bands and bands.is_impossible) or (mode is Oversize.BAND and not bands):
        estimate += " and cannot run in bands"
    problem = f"{forward} needs {estimate}, and the budget is {format_bytes(allowed.bytes)}"
    if has_failed:
        problem += f". It ran out of memory, with {format_bytes(allowed.limit.free)} free"
    can_be_inexact = forward.run_tiled or forward.run_scaled
    if mode is Oversize.ERROR or (mode is Oversize.BAND and can_be_inexact):
        return allowed.exceeded(f"{problem}; set memsafe.oversize=auto", needed, Refusal.NOT_ALLOWED)
    ending = "; not even a 128x128 tile fits" if can_be_inexact else ""
    return allowed.exceeded(problem + ending, needed, Refusal.NOTHING_FITS)
