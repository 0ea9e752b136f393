"""Follows Paddle's allocator from one operator to the next.

Paddle's own peak counter must not be reset, since the trainers log it, and a polling thread misses short peaks when the
machine is busy. So the count is read each time that a function returns, through Python's profiling hook. The same
work then always gives the same figures.
"""

from __future__ import annotations

import functools
import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from ....probes.allocator import Allocator
from ....runtime import Patch, current
from ....runtime.rewiring import temporary_attr
from ....terms import Series
from .protocols import Tensor

__all__ = ["ARITHMETIC", "Meter", "metering"]

# Python calls these without telling the profiling hook, and frees their temporary operands straight afterwards.
ARITHMETIC = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")]
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv2d_transpose")


class Meter:
    """Sizes are bytes that Paddle has allocated on its device, in any thread."""

    def __init__(self, allocator: Allocator, series: Series) -> None:
        self._allocator = allocator
        self._series = series
        self._peak = self._last = self.now()
        self.largest_softmax = 0

    def now(self) -> int:
        return self._allocator.sizes()[self._series]

    def take_peak(self) -> int:
        """The highest size since the last call of this method."""
        now = self.now()
        peak, self._peak = max(self._peak, now), now
        return peak

    def note(self, unseen: int = 0) -> None:
        """Read the size now. `unseen` is what an operator has just held besides, and freed again."""
        self._last = self.now()
        self._peak = max(self._peak, self._last + unseen)

    def note_softmax(self) -> None:
        before = self._last
        self.note()
        self.largest_softmax = max(self.largest_softmax, self._last - before)


@contextmanager
def metering(allocator: Allocator, series: Series) -> Iterator[Meter]:
    """A meter that follows what the calling thread computes inside the block.

    The garbage collector is paused, since older tensors that it freed would make the block look cheaper than it is.
    """
    import paddle

    patcher = current().patcher

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        is_softmax = event in ("c_call", "c_return") and getattr(argument, "__name__", "") == "softmax"
        if event == "c_return" and is_softmax:
            meter.note_softmax()
        elif event == "c_return" or is_softmax:
            meter.note()

    with ExitStack() as cleanup:
        if gc.isenabled():
            gc.disable()
            cleanup.callback(gc.enable)
        meter = Meter(allocator, series)
        for name in ARITHMETIC:
            patch = Patch("paddle", name, "...", functools.partial(_operator, meter), "measuring")
            patcher.install_on(paddle.Tensor, patch)
            cleanup.callback(patcher.remove, patch)
        for name in _CONVOLUTIONS if series is Series.CPU else ():
            wrapper = functools.partial(_convolution, meter, getattr(paddle._C_ops, name))
            cleanup.enter_context(temporary_attr(paddle._C_ops, name, wrapper))
        profiler: Any = sys.getprofile()
        cleanup.callback(getattr(profiler, "enable", None) or functools.partial(sys.setprofile, profiler))
        sys.setprofile(on_event)
        yield meter


def _operator(meter: Meter, stock: Callable[..., Any], *operands: Any) -> Any:
    result = stock(*operands)
    meter.note()
    return result


def _convolution(meter: Meter, stock: Callable[..., Any], x: Tensor, weight: Tensor, strides: Any, *args: Any) -> Any:
    """On a CPU, all but a plain 1x1 convolution unfolds one image: a column of kernel values for each pixel."""
    output = stock(x, weight, strides, *args)
    is_transposed = stock.__name__.endswith("transpose")
    if is_transposed or math.prod([*weight.shape[2:], *strides]) > 1:
        pixels = math.prod((x if is_transposed else output).shape[2:])
        meter.note(unseen=pixels * math.prod(weight.shape[1:]) * output.element_size())
    return output
