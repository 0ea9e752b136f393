"""Prices PaddleSeg's evaluation of one image: the network, and then the logits of every class at full size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....guards.policy import makes_inputs_fit
from ....scan.limits import Limits
from ....scan.resize import Size
from ....scan.spec import Fix, ScanSpec, StepVerdict
from ....sizes import format_bytes
from ....terms import DeviceKind, Severity
from ..costs import Segmenter

__all__ = ["Evaluation"]

_WINDOW_SIDES = (1024, 768, 512, 256)
_AUGMENTED_MAPS = 3  # the running sum, and one scale's logits before and after softmax
_WINDOWS_OVER_A_PIXEL = 4
# Under the toolkit, in bytes a pixel whatever the classes:
_BOUNDED_LOGITS = 25
_MORE_IF_AUGMENTED = 12
_MORE_IN_WINDOWS = 40


@dataclass
class Evaluation:
    spec: ScanSpec
    costs: Segmenter
    classes: int
    windows_fix: Callable[[int], Fix]
    """The fix that evaluates in sliding windows with this side."""
    window: Size | None = None
    """Set if it already does."""
    largest_scale: float | None = None
    """Set under `aug_eval`."""
    restores_size: bool = False
    """Whether the logits are resized to the image's own size."""
    needs_all_logits: bool = False
    """Whether the metric reads more than each pixel's best class, so that no guard bounds the logits."""
    unknown_transforms: Sequence[str] = ()

    def judge(self, size: Size, shape: Size, limits: Limits) -> StepVerdict:
        """`size` is the image's, and `shape` is the network's input."""
        stock, protected = self._stock(size, shape, limits), self._protected(size, shape, limits)
        if self._stock_fits(size, shape, limits):
            return StepVerdict(stock)
        protection_fits = protected is not None and protected <= limits.budget
        if protection_fits and self._is_guarded:
            return StepVerdict(min(stock, limits.budget), "oversize")

        message = self._describe(size, shape, limits)
        if protected is not None and protection_fits:
            message += f" Protected, it runs in bands, with the same result, in about {format_bytes(protected)}."
            fix = self.spec.fix_with("memsafe.oversize=auto", protected=True)
        else:
            why = "its attention spans the image" if protected is None else f"bands need {format_bytes(protected)}"
            message += f" Protected, it is refused with BudgetError, because {why}."
            remedy, fix = self._remedy(size, shape, limits)
            message += remedy
        is_sure = self.costs.network.known or stock > 2 * limits.budget
        if self.unknown_transforms:
            message += f" That is so only if {', '.join(self.unknown_transforms)} does not make it smaller."
            is_sure = False
        fix = Fix(fix.text, {**fix.details, "input_shape": list(shape), "bytes_in_bands": protected})
        return StepVerdict(stock, None, message, fix, Severity.ERROR if is_sure else Severity.WARNING)

    @property
    def _is_guarded(self) -> bool:
        return makes_inputs_fit(self.spec.guard("oversize"))

    def _describe(self, size: Size, shape: Size, limits: Limits) -> str:
        network, stock = self.costs.network, self._stock(size, shape, limits)
        message = f"This {size[1]}x{size[0]} image is evaluated at {shape[1]}x{shape[0]}"
        if self.window:
            message += f", in windows of {self.window[1]}x{self.window[0]}"
        message += (
            f". A step takes an estimated {format_bytes(stock)}, {'over' if stock > limits.budget else 'within'} the "
            f"budget of {format_bytes(limits.budget)}: {format_bytes(self._logits(size, shape, limits))} for the logits "
            f"of {self.classes:,} classes, and the rest for the network ({network.basis(limits.device)})."
        )
        if self._window_sums(shape) > limits.host:
            message += f" Adding up the windows takes {format_bytes(self._window_sums(shape))} of host memory."
        if not network.known:
            message += " This network was not measured, so this is the cautious case."
        return message

    def _remedy(self, size: Size, shape: Size, limits: Limits) -> tuple[str, Fix]:
        """A sentence and a fix for an image that cannot be evaluated exactly."""
        for side in _WINDOW_SIDES:
            windows = replace(self, window=(side, side))
            protected = windows._protected(size, shape, limits) if self._is_guarded else None
            if windows._stock_fits(size, shape, limits) or (protected is not None and protected <= limits.budget):
                sentence = f" Sliding windows (--is_slide) of {side} px fit, but give a slightly different metric."
                return sentence, self.windows_fix(side)
        sentence = " Sliding windows (--is_slide) do not fit either, because their logits are added up at full size."
        return sentence, Fix("Cut the evaluation images and their labels into smaller ones.")

    def _stock_fits(self, size: Size, shape: Size, limits: Limits) -> bool:
        return self._stock(size, shape, limits) <= limits.budget and self._window_sums(shape) <= limits.host

    def _stock(self, size: Size, shape: Size, limits: Limits) -> int:
        return self.costs.peak(limits.device, self._network_pixels(shape)) + self._logits(size, shape, limits)

    def _protected(self, size: Size, shape: Size, limits: Limits) -> int | None:
        """None for a network that cannot run in bands."""
        if not self.costs.runs_in_bands:
            return None
        network = self.costs.network.peak_in_bands(limits.device, self._network_pixels(shape))
        if self.needs_all_logits:
            return network + self._logits(size, shape, limits)
        pixels = self._scaled_pixels(shape)
        a_pixel = _BOUNDED_LOGITS + _MORE_IF_AUGMENTED * bool(self.largest_scale) + _MORE_IN_WINDOWS * bool(self.window)
        # The network's logits are kept as they are before its last resizing, unless their argmax is enough.
        kept = 4 * self.classes * pixels // self.costs.logits_stride**2 * (_WINDOWS_OVER_A_PIXEL if self.window else 1)
        if self.costs.logits_stride == 1 and not (self.restores_size or self.window or self.largest_scale):
            kept = 0
        return network + kept + a_pixel * max(pixels, math.prod(size))

    def _logits(self, size: Size, shape: Size, limits: Limits) -> int:
        """What stock holds on the device."""
        values = self._scaled_pixels(shape) + self.restores_size * math.prod(size)
        if self.largest_scale:
            values += _AUGMENTED_MAPS * math.prod(shape)
        if not self.window:
            return 4 * self.classes * values
        in_float64 = 8 * self.classes * values
        return max(in_float64, self._window_sums(shape)) if limits.device is DeviceKind.CPU else in_float64

    def _window_sums(self, shape: Size) -> int:
        """In host memory and float64: the sum of the windows' logits, their mean, and a count."""
        return (16 * self.classes + 8) * self._scaled_pixels(shape) if self.window else 0

    def _scaled_pixels(self, shape: Size) -> int:
        return int(math.prod(shape) * (self.largest_scale or 1) ** 2)

    def _network_pixels(self, shape: Size) -> int:
        if not self.window:
            return self._scaled_pixels(shape)
        scale = self.largest_scale or 1
        return math.prod(min(int(side * scale), window) for side, window in zip(shape, self.window))
