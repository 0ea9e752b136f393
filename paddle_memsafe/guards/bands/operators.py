"""The table of known operators. From an operator's attributes, it gives the rows that each row of the output reads.

Pairs are `(height, width)`. An operator that is not here runs on whole maps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

__all__ = [
    "POINT",
    "Geometry",
    "Operator",
    "Reduction",
    "Shape",
    "convolution",
    "global_reduction",
    "padding",
    "padding_pairs",
    "pointwise",
    "pooling",
    "resizing",
    "transposed_convolution",
]

Shape = tuple[int, int, int, int]
Paddings = Sequence[tuple[int, int]]
"""For each axis, the padding before and after it."""
_ROWS_AROUND = {"nearest": 0, "bilinear": 1, "bicubic": 2}


@dataclass(frozen=True)
class Geometry:
    """Along one axis, row `j` of the output reads the input from `j * down // up - before` to `... + after`.

    The operator runs unchanged on those rows, and what it makes of the cut edges is thrown away.
    """

    before: int = 0
    after: int = 0
    down: int = 1
    up: int = 1
    is_unpadded: bool = False
    """The operator is given its rows with the zeros beyond the image's edge, and pads nothing along this axis."""

    def first_read(self, start: Any) -> Any:
        """For the output from row `start`, which may be an array. It may lie outside the input."""
        first = start * self.down // self.up - self.before
        return first if self.is_unpadded else first // self.down * self.down  # or the strides would not line up

    def stop_read(self, stop: Any) -> Any:
        return (stop - 1) * self.down // self.up + self.after + 1

    def last_start(self, length: int) -> int:
        """An operator that pads for itself must be given at least one row of its input, which has `length`."""
        return (length - 1) // self.down * self.down


POINT = Geometry()


class Reduction(Enum):
    SUM = auto()
    MEAN = auto()
    MEAN_IN_ORDER = auto()
    """Adds one float32 after another, as Paddle's pooling does on a CPU. On a large page that rounds by up to 1%."""
    MAX = auto()
    MIN = auto()


@dataclass(frozen=True)
class Operator:
    shape: Shape
    """Of its output."""
    along: tuple[Geometry | None, Geometry | None]
    """None for an axis along which it is not local."""
    scratch: float = 0
    """The numbers that it holds while it runs, beside its inputs and output, for each pixel of the output."""
    work: float = 1
    """Multiplications for each number of the output."""
    reduction: Reduction | None = None
    """Set if it reduces each channel to one number."""
    is_resizing: bool = False
    """It treats each channel alone, so it can run on one at a time."""


def pointwise(shape: Shape, scratch: float = 0) -> Operator:
    """Each pixel of the output depends on that pixel of the inputs alone. An input of one row is broadcast."""
    return Operator(shape, (POINT, POINT), scratch)


def padding_pairs(
    size: Sequence[int], reach: Sequence[int], strides: Sequence[int], paddings: Sequence[int], algorithm: str
) -> list[tuple[int, int]]:
    """From Paddle's attributes: two or four `paddings`, and `EXPLICIT`, `SAME` or `VALID`."""
    if algorithm == "VALID":
        return [(0, 0), (0, 0)]
    if algorithm == "SAME":
        totals = [max(0, (-(-n // stride) - 1) * stride + k - n) for n, k, stride in zip(size, reach, strides)]
        return [(total // 2, total - total // 2) for total in totals]
    if len(paddings) == 2:
        return [(paddings[0], paddings[0]), (paddings[1], paddings[1])]
    return [(paddings[0], paddings[1]), (paddings[2], paddings[3])]


def convolution(
    shape: Shape, weight: Sequence[int], strides: Sequence[int], pads: Paddings, dilations: Sequence[int]
) -> Operator:
    """`weight` is the shape of its kernel: outputs, inputs of a group, height and width."""
    size, along = [], []
    for length, kernel, stride, (before, after), dilation in zip(shape[2:], weight[2:], strides, pads, dilations):
        reach = dilation * (kernel - 1) + 1
        size.append((length + before + after - reach) // stride + 1)
        along.append(Geometry(before, reach - 1 - before, down=stride))
    if along != [POINT, POINT]:
        along = [Geometry(each.before, each.after, each.down, is_unpadded=True) for each in along]
    work = math.prod(weight[1:])
    unfolded = 0 if along == [POINT, POINT] else work  # on a CPU, a column of inputs for each pixel
    return Operator((shape[0], weight[0], size[0], size[1]), (along[0], along[1]), unfolded, work)


def transposed_convolution(
    shape: Shape,
    weight: Sequence[int],
    groups: int,
    strides: Sequence[int],
    pads: Paddings,
    dilations: Sequence[int],
    extra: Sequence[int],
) -> Operator:
    """`weight` is inputs, outputs of a group, height and width. `extra` is its `output_padding`."""
    size, along = [], []
    for axis, (before, after) in enumerate(pads):
        stride, reach = strides[axis], dilations[axis] * (weight[2 + axis] - 1) + 1
        size.append((shape[2 + axis] - 1) * stride - before - after + reach + extra[axis])
        # The second figure is what makes the output of a band long enough, once its padding has been cut off.
        rows_after = max(-(-before // stride), -(-(stride + before + after - reach) // stride))
        along.append(Geometry(max(0, (reach - 1 - before) // stride), rows_after, up=stride))
    per_pixel = math.prod(weight[2:]) / math.prod(strides)
    output = shape[0], weight[1] * groups, size[0], size[1]
    return Operator(output, (along[0], along[1]), weight[1] * per_pixel, weight[0] / groups * per_pixel)


def pooling(
    shape: Shape, kernel: Sequence[int], strides: Sequence[int], pads: Paddings, ceil_mode: bool
) -> Operator | None:
    """None if a window could lie wholly in the padding. Paddle's releases disagree on the size of such an output."""
    size, along = [], []
    for length, reach, stride, (before, after) in zip(shape[2:], kernel, strides, pads):
        count = (length + before + after - reach + (stride - 1 if ceil_mode else 0)) // stride + 1
        if max(before, after) >= reach or (count - 1) * stride - before >= length or length < reach:
            return None
        size.append(count)
        # With `ceil_mode` the last window overhangs, and a band of only that window would give no output.
        along.append(Geometry(before + (reach if ceil_mode else 0), reach - 1 - before, down=stride))
    return Operator((shape[0], shape[1], size[0], size[1]), (along[0], along[1]), work=math.prod(kernel))


def padding(shape: Shape, pads: Paddings, mode: str) -> Operator:
    size, along = [], []
    for length, (before, after) in zip(shape[2:], pads):
        size.append(length + before + after)
        most = max(before, after)  # a reflection reads that far from the edge
        is_local = min(before, after) >= 0 and (mode != "circular" or not most)
        along.append(Geometry(before + 2 * most + 1, most + 1) if is_local else None)
    return Operator((shape[0], shape[1], size[0], size[1]), (along[0], along[1]))


def resizing(
    shape: Shape, size: Sequence[int], scales: Sequence[float] | None, method: str, align_corners: bool
) -> Operator:
    """`size` is the output's. `scales` are given if they, and not the sizes, decide where each row is sampled."""
    along: list[Geometry | None] = []
    for axis, (old, new) in enumerate(zip(shape[2:], size)):
        around, is_exact_scale = _ROWS_AROUND[method], scales is None or scales[axis] * old == new
        if align_corners or not is_exact_scale:
            along.append(None)
        elif new % old == 0 and _rounds_well(new // old, new):
            along.append(Geometry(around, around, up=new // old))
        elif old % new == 0 and math.log2(old // new).is_integer():
            factor = old // new  # a band must hold whole blocks of rows, or its own ratio would differ
            along.append(Geometry(around * factor, (1 + around) * factor - 1, down=factor))
        else:
            along.append(None)
    return Operator((shape[0], shape[1], size[0], size[1]), (along[0], along[1]), work=4, is_resizing=True)


def _rounds_well(factor: int, length: int) -> bool:
    """Paddle finds a row's source in float32. For a factor such as 41, that can fall just short of a whole number."""
    rows = np.arange(length)
    return bool(np.array_equal((np.float32(1 / factor) * rows.astype(np.float32)).astype(int), rows // factor))


def global_reduction(shape: Shape, kind: Reduction) -> Operator:
    return Operator((shape[0], shape[1], 1, 1), (None, None), work=shape[2] * shape[3], reduction=kind)
