"""DBNet's threshold target, computed only inside the image and only near each edge.

The values are those of PaddleOCR's `MakeBorderMap`, rounding included, so that a model trains the same either way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import MemSafeError, require
from ..log import warn_once
from ..masks.inputs import checked_size

__all__ = [
    "Distances",
    "Draw",
    "border_map",
    "draw_border",
    "draw_distances",
    "drawable",
    "draws_the_same",
    "padded_outline",
]

Distances = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Takes a row of x, a column of y and the two ends of an edge. Gives each pixel's distance from that edge."""

_FARTHEST = 1 << 24  # beyond this, float32 cannot tell one pixel from the next
_BAND_PIXELS = 1 << 15
_CHANNEL_COUNTS = (1, 3, 4)

Draw = Callable[[np.ndarray, np.ndarray, np.ndarray], object]
"""Adds a `[V, 2]` polygon to a canvas and to a mask."""

_SAMPLE_SIZE = (150, 200)
_SAMPLE_POLYGONS = (
    [[30.4, 20.7], [170.2, 31.1], [161.9, 120.3], [24.6, 104.8]],  # large and tilted
    [[10, 130], [190, 130], [190, 138], [10, 138]],  # a line of text
    [[100.5, 5.2], [106.1, 5.9], [105.3, 10.6], [100.2, 10.1]],  # a dot
    [[60.3, 60.1], [90.8, 45.5], [120.2, 62.4], [116.7, 80.9], [90.1, 64.2], [65.5, 78.6]],  # curved, inside the first
    [[-20.5, -8.3], [40.1, -4.4], [35.7, 25.2], [-18.2, 22.9]],  # over the near edges
    [[175.3, 110.6], [230.8, 140.2], [180.4, 170.7]],  # over the far edges
)


def border_map(
    polygons: Iterable[Any],
    image_size: Sequence[int],
    shrink_ratio: float = 0.4,
    thresh_min: float = 0.3,
    thresh_max: float = 0.7,
) -> tuple[np.ndarray, np.ndarray]:
    """DBNet's `threshold_map` and `threshold_mask`, as float32 `[height, width]` arrays.

    `image_size` is `(height, width)`, or the `shape` of a `[height, width, channels]` image.
    `polygons` are `[V, 2]` x, y points; leave out the ignored ones. Memory follows the image's size, whatever a
    polygon's extent or vertex count. A polygon that is empty, has no area or holds NaN is skipped with one warning.
    Needs OpenCV and pyclipper.
    """
    size = _height_and_width(image_size)
    canvas, mask = np.zeros(size, np.float32), np.zeros(size, np.float32)
    for polygon in polygons:
        if not draw_border(polygon, canvas, mask, shrink_ratio):
            warn_once("border_map skipped a polygon that is empty, has no area or holds NaN")
    return canvas * (thresh_max - thresh_min) + thresh_min, mask


def _height_and_width(image_size: Any) -> tuple[int, int]:
    if np.shape(image_size) != (3,):
        return checked_size(image_size)
    height, width, channels = image_size
    if height in _CHANNEL_COUNTS and channels not in _CHANNEL_COUNTS:
        raise MemSafeError(f"image_size {tuple(image_size)} seems to have its channels first; pass (height, width)")
    return checked_size((height, width))


def drawable(polygon: np.ndarray) -> bool:
    """Whether there are three or more points, all finite and within reach."""
    return len(polygon) >= 3 and bool(np.abs(polygon).max() <= _FARTHEST)


def draw_border(polygon: Any, canvas: np.ndarray, mask: np.ndarray, shrink_ratio: float) -> bool:
    """Add one polygon to `canvas` and `mask`. Returns False if it is degenerate, and so was not drawn."""
    cv2 = require("cv2", "opencv-python")
    points = np.array(polygon)
    if points.size and points.shape[1:] != (2,):
        raise MemSafeError(f"a polygon must have shape [V, 2], got {list(points.shape)}")
    if not drawable(points):
        return False
    corners = (points.astype(np.float64) - points[0]).tolist()
    edges = list(zip(corners, corners[1:] + corners[:1]))
    area = abs(sum(a[0] * b[1] - a[1] * b[0] for a, b in edges)) / 2
    if area <= 0:
        return False
    reach = area * (1 - shrink_ratio**2) / sum(math.dist(a, b) for a, b in edges)
    padded = padded_outline(points, reach)
    if not len(padded):
        return False
    cv2.fillPoly(mask, [padded], 1.0)
    draw_distances(points, padded, reach, canvas, _paddleocr_distances)
    return True


def draws_the_same(first: Draw, second: Draw) -> bool:
    """Whether two functions draw the same border map and mask for a small sample of polygons."""
    maps = np.zeros((2, 2, *_SAMPLE_SIZE), np.float32)
    for draw, (canvas, mask) in zip((first, second), maps):
        for polygon in _SAMPLE_POLYGONS:
            draw(np.array(polygon, np.float32), canvas, mask)
    return bool(np.abs(maps[0] - maps[1]).max() <= 1e-6)


def padded_outline(points: np.ndarray, reach: float) -> np.ndarray:
    """The polygon grown by `reach` pixels, as int32 `[V, 2]`. Empty if it has no outline."""
    pyclipper = require("pyclipper", "pyclipper")
    offset = pyclipper.PyclipperOffset()
    offset.AddPath(points.astype(np.int64).tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    outlines = offset.Execute(reach)
    return np.array(outlines[0] if outlines else [], np.int32)


def draw_distances(
    points: np.ndarray, padded: np.ndarray, reach: float, canvas: np.ndarray, distances: Distances
) -> None:
    """Raise `canvas` to 1 on the polygon's edges, falling to 0 at `reach` from them. `padded` is its grown outline."""
    low, high = padded.min(axis=0).tolist(), padded.max(axis=0).tolist()
    (columns, xs), (rows, ys) = (_visible(low[axis], high[axis], canvas.shape[1 - axis]) for axis in (0, 1))
    if xs and ys:
        points = (points - np.array(low)).astype(points.dtype if points.dtype.kind == "f" else np.int64)
        nearest = np.ones((len(ys), len(xs)), np.float32)
        with np.errstate(all="ignore"):
            for edge in zip(points, np.roll(points, -1, axis=0)):
                _lower_near_edge(nearest, xs, ys, edge, reach, distances)
        np.fmax(np.subtract(1, nearest, out=nearest), canvas[rows, columns], out=canvas[rows, columns])


def _visible(low: int, high: int, length: int) -> tuple[slice, range]:
    """Along one axis: the pixels of the image to draw on, and their coordinates from the padded polygon's corner.

    For a polygon just past the far edge, stock's indices wrap around and it draws one stray line. So does this.
    """
    first, last = (min(max(0, edge), length - 1) for edge in (low, high))
    return slice(first, last + 1), range(high - low + 1)[first - low : last - low + 1]


def _lower_near_edge(
    nearest: np.ndarray, xs: range, ys: range, edge: tuple[np.ndarray, np.ndarray], reach: float, distances: Distances
) -> None:
    """Lower `nearest` to the distance from the edge, in units of `reach`, wherever that can be under 1."""
    (ax, ay), (bx, by) = (end.tolist() for end in edge)
    margin = reach + 2 + 3e-4 * math.hypot(ax - bx, ay - by)
    left, right = max(xs.start, int(min(ax, bx) - margin)), min(xs.stop, int(max(ax, bx) + margin) + 1)
    top, bottom = max(ys.start, int(min(ay, by) - margin)), min(ys.stop, int(max(ay, by) + margin) + 1)
    if left >= right:
        return
    x = np.arange(left, right, dtype=np.float64)
    step = max(1, _BAND_PIXELS // len(x))
    for start in range(top, bottom, step):
        y = np.arange(start, min(start + step, bottom), dtype=np.float64)[:, None]
        # Rounding makes some pixels on the edge NaN, which stock leaves undrawn. np.minimum carries that along.
        band = nearest[start - ys.start : start - ys.start + len(y), left - xs.start : right - xs.start]
        np.minimum(band, distances(x, y, *edge) / reach, out=band, casting="same_kind")


def _paddleocr_distances(x: np.ndarray, y: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    length2 = float(np.square(a[0] - b[0]) + np.square(a[1] - b[1]))  # in the polygon's own precision
    (ax, ay), (bx, by) = a.tolist(), b.tolist()
    to_a, to_b = np.square(x - ax) + np.square(y - ay), np.square(x - bx) + np.square(y - by)
    product = to_a * to_b
    # Where the edge subtends an obtuse angle, the triangle's height is the distance; elsewhere the nearer end's is.
    cosine = (length2 - to_a - to_b) / (2 * np.sqrt(product))
    sine2 = 1 - np.square(cosine)
    sine2[product == 0] = 0
    return np.sqrt(np.where(cosine < 0, np.minimum(to_a, to_b), product * sine2 / length2))
