"""What every label format is reduced to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

__all__ = ["Polygon", "Sample", "Source", "declared_size", "polygon_of"]


@dataclass(frozen=True)
class Source:
    """One label file, or a folder with none."""

    format: str
    """`folder`, `coco`, `voc`, `ocr-det`, `ocr-rec`, `lmdb`, `mmocr` or `mmocr-lines`."""
    images: str
    labels: str | None = None
    delimiter: str = "\t"
    stores: dict[str, Any] = field(default_factory=dict, compare=False)
    """LMDBs that this process has open, by real path. One cannot be opened twice."""
    habits: dict[str, int] = field(default_factory=dict, compare=False)
    """Filled in by reading: the first line that shows each way of saving that a trainer may trip over."""


class Polygon(NamedTuple):
    xs: Sequence[float]
    ys: Sequence[float]


@dataclass
class Sample:
    name: str | None
    """The image's path as the labels give it."""
    line: int | None = None
    key: Any = None
    """In a JSON file, which image entry this is."""
    declared: tuple[int, int] | None = None
    instances: int | None = None
    polygons: Sequence[Polygon] = ()
    problem: str | None = None
    """Why the label is bad."""
    data: Any = None
    """The encoded image, where it is no file."""


def polygon_of(points: Any) -> Polygon:
    """From `[[x, y], ...]` or `[x, y, x, y, ...]`. Raises ValueError with the reason."""
    try:
        if isinstance(points[0], list):
            xs, ys = zip(*points)
            if sum(map(len, points)) != 2 * len(xs):
                raise TypeError
        else:
            xs, ys = points[0::2], points[1::2]
        try:
            total = float(sum(xs) + sum(ys))
        except TypeError:  # numbers written as strings
            xs, ys = tuple(map(float, xs)), tuple(map(float, ys))
            total = sum(xs) + sum(ys)
    except (TypeError, ValueError, LookupError, OverflowError):
        raise ValueError(f"{points!r:.60} is not a list of x, y points") from None
    if not math.isfinite(total):
        raise ValueError("a polygon holds NaN or infinity")
    if len(xs) < 3 or len(xs) != len(ys):
        raise ValueError(f"{points!r:.60} is not a polygon of three or more points")
    return Polygon(xs, ys)


def declared_size(height: Any, width: Any) -> tuple[int, int] | None:
    if height is None and width is None:
        return None
    try:
        return round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its size, {width!r:.20} x {height!r:.20}, is not two numbers") from None
