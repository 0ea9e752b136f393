"""Samples this process's memory between steps, and finds its peak inside each step."""

from __future__ import annotations

from ..probes.allocator import Allocator
from ..probes.process import OwnMemory, peak_rss
from ..probes.several_cards import AllocatorGroup
from ..probes.torch_allocator import TorchAllocator
from ..terms import Series, Sizes
from .failsafe import Failsafe

__all__ = ["StepSampler"]

_ALLOCATOR = "Paddle allocator"
_TORCH = "PyTorch allocator"
_RSS = Series.RSS


class StepSampler:
    """`end_step` runs at every step with cold caches, where each call and dictionary shows. So it is kept flat."""

    def __init__(self, failsafe: Failsafe) -> None:
        self._failsafe = failsafe
        self._process = OwnMemory()
        self.file_bytes = self._process.file_bytes
        self._host = failsafe.call(_ALLOCATOR, lambda: Allocator.find("cpu"))
        self._paddle: Allocator | AllocatorGroup | None = self._host
        self.cards: dict[int, Allocator] = {}
        """By ordinal, the cards on which Paddle has put something. It is replaced whole, since two threads read it."""
        self._torch: TorchAllocator | None = None
        self.baseline: Sizes = {}
        """The sizes when the last step ended."""
        self._polled: Sizes = {}
        self._lifetime_peaks: Sizes = {}
        if default := failsafe.call(_ALLOCATOR, Allocator.find):
            default.warn_if_not_counted()
        self.find_cards()
        self.end_step()

    @property
    def cuda_ordinals(self) -> list[int]:
        """The cards in use that NVML may know."""
        return [self._torch.gpu] if self._torch else [ordinal for ordinal, card in self.cards.items() if card.is_cuda]

    def read(self) -> Sizes:
        """The sizes now."""
        now = {_RSS: self._process.rss()}
        if self._paddle:
            now |= self._failsafe.call(_ALLOCATOR, self._paddle.sizes) or {}
        if self._torch:
            now |= self._failsafe.call(_TORCH, self._torch.sizes) or {}
        return now

    def find_cards(self, failed_card: int | None = None) -> None:
        """Look for cards that have come into use. A framework's default card may be one that no model is on.

        `failed_card` is one on which Paddle ran out of memory, perhaps before it had put anything there.
        """
        host = self._host
        if host and not self._torch:
            ordinals = self._failsafe.call(_ALLOCATOR, host.cards_in_use) or set()
            if new := ordinals.union([] if failed_card is None else [failed_card]).difference(self.cards):
                self._failsafe.call(_ALLOCATOR, lambda: self._add_cards([host.on_card(ordinal) for ordinal in new]))
        if not self.cards and not self._torch:
            self._torch = self._failsafe.call(_TORCH, TorchAllocator.find)

    def _add_cards(self, allocators: list[Allocator]) -> None:
        cards = {**self.cards, **{card.gpu: card for card in allocators if card.gpu is not None}}
        if cards:
            self.cards = dict(sorted(cards.items()))
            self._paddle = AllocatorGroup(list(cards.values())) if len(cards) > 1 else next(iter(cards.values()))

    def read_card(self, ordinal: int) -> Sizes:
        """What Paddle holds on one of `cards`."""
        sizes = self._failsafe.call(_ALLOCATOR, self.cards[ordinal].sizes) or {}
        return {series: size for series, size in sizes.items() if series is not Series.CPU}

    def gpu_limit(self) -> int:
        """The limit that the user has put on this process's memory on each card, or 0."""
        if self._torch:
            return self._failsafe.call(_TORCH, self._torch.gpu_limit) or 0
        card = next(iter(self.cards.values()), None)
        return (self._failsafe.call(_ALLOCATOR, card.gpu_flag_limit) or 0) if card else 0

    def gpu_ceiling(self) -> int:
        """The most that the framework could hold on all its cards, where it knows that itself. Otherwise 0."""
        if plug_ins := [card for card in self.cards.values() if not card.is_cuda]:
            return self._failsafe.call(_ALLOCATOR, lambda: sum(card.gpu_total() for card in plug_ins)) or 0
        return self.gpu_limit() * max(1, len(self.cards))

    def poll(self) -> Sizes:
        """`read`, from the sampling thread. The highest readings count towards the current step's peak."""
        now, polled = self.read(), self._polled
        for series, size in now.items():
            if size > polled.get(series, 0):
                polled[series] = size
        return now

    def end_step(self) -> tuple[Sizes, Sizes]:
        """Take a new `baseline`. Returns the peaks of the step, and how far each was above both its ends.

        The system's own peak counters are never reset, since the trainers log them. So a peak is exact only if it is
        the highest of the whole run. A lower one is as high as `poll` happened to see.
        """
        polled, self._polled = self._polled, {}
        start, old_peaks = self.baseline, self._lifetime_peaks
        end = self.baseline = self.read()
        new_peaks = self._lifetime_peaks = {_RSS: peak_rss()}
        if self._paddle:
            new_peaks |= self._failsafe.call(_ALLOCATOR, self._paddle.peaks) or {}
        if self._torch:
            new_peaks |= self._torch.peaks()
        peaks, transient = {}, {}
        for series, highest in new_peaks.items():
            at_ends = max(start.get(series, 0), end.get(series, 0))
            seen = highest if highest > old_peaks.get(series, highest) else polled.get(series, 0)
            peaks[series] = peak = max(at_ends, seen)
            transient[series] = peak - at_ends
        return peaks, transient
