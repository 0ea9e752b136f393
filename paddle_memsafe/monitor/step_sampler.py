"""Samples this process's memory between steps, and finds its peak inside each step."""

from __future__ import annotations

from ..probes.allocator import Allocator
from ..probes.process import OwnMemory, peak_rss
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
        self._paddle = failsafe.call(_ALLOCATOR, Allocator.find)
        self._torch: TorchAllocator | None = None
        self.gpu = self._paddle.gpu if self._paddle else None
        """The CUDA ordinal in use. PyTorch's is known once it has put something there."""
        self.baseline: Sizes = {}
        """The sizes when the last step ended."""
        self._polled: Sizes = {}
        self._lifetime_peaks: Sizes = {}
        self.find_gpu()
        self.end_step()

    @property
    def is_cuda(self) -> bool:
        return self._torch is not None or (self._paddle is not None and self._paddle.is_cuda)

    def read(self) -> Sizes:
        """The sizes now."""
        now = {_RSS: self._process.rss()}
        if self._paddle:
            now |= self._failsafe.call(_ALLOCATOR, self._paddle.sizes) or {}
        if self._torch:
            now |= self._failsafe.call(_TORCH, self._torch.sizes) or {}
        return now

    def find_gpu(self) -> None:
        if self.gpu is None and (found := self._failsafe.call(_TORCH, TorchAllocator.find)):
            self._torch, self.gpu = found, found.gpu

    def gpu_limit(self) -> int:
        """The cap that the user has put on this process's GPU memory, or 0."""
        if self._torch:
            return self._failsafe.call(_TORCH, self._torch.gpu_limit) or 0
        if self._paddle and self.gpu is not None:
            return self._failsafe.call(_ALLOCATOR, self._paddle.gpu_flag_limit) or 0
        return 0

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
