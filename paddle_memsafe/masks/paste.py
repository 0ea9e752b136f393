"""From small masks and their boxes straight to COCO RLE."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import MemSafeError
from .inputs import checked, checked_size
from .outline import outline_toggles
from .rle import Rle, decode_toggles, empty_rle, encode_toggles

__all__ = ["paste_capped_rle", "paste_masks_rle"]


def paste_masks_rle(masks: Any, boxes: Any, image_size: Any, threshold: float = 0.5) -> list[Rle]:
    """Paste masks into their boxes and return COCO RLEs, without building any bitmap.

    The result is that of PaddleDetection's `paste_mask(...) >= threshold`, except at pixels whose value is within
    1e-4 of the threshold. Time and memory follow the length of the outlines, not the image's area.

    Args:
        masks: `[N, M, M]` probabilities, as an array or a tensor. They need not be square.
        boxes: `[N, 4]` as x0, y0, x1, y1 in image pixels. They may reach outside the image.
        image_size: `(height, width)`.
        threshold: A pixel is set where its value is at least this.

    Returns:
        N dicts `{"size": [height, width], "counts": str}`. An empty or inverted box gives an empty mask.
        So does NaN or infinity in a mask or box, with one warning.
    """
    size = checked_size(image_size)
    masks, boxes, usable = checked(masks, boxes)
    if not math.isfinite(threshold):
        raise MemSafeError(f"threshold must be a finite number, got {threshold}")
    if len(usable) < len(masks):
        pasted = dict(zip(usable.tolist(), paste_masks_rle(masks[usable], boxes[usable], size, threshold)))
        return [pasted.get(index) or empty_rle(size) for index in range(len(masks))]
    groups = outline_toggles(masks, boxes, size, threshold)
    return [rle for toggles, count in groups for rle in encode_toggles(toggles, count, size)]


def paste_capped_rle(masks: Any, boxes: Any, image_size: Any, input_size: Any, threshold: float = 0.5) -> list[Rle]:
    """Paste at `input_size`, then enlarge by nearest neighbour to `image_size`. Approximate; never pastes larger."""
    size = checked_size(image_size)
    height, width = (min(sides) for sides in zip(size, checked_size(input_size)))
    masks, boxes, _ = checked(masks, boxes)
    scale = np.array([width / size[1], height / size[0]] * 2)
    return [_enlarge(rle, size) for rle in paste_masks_rle(masks, boxes * scale, (height, width), threshold)]


def _enlarge(rle: Rle, size: tuple[int, int]) -> Rle:
    height, width = rle["size"]
    toggles = decode_toggles(rle)
    # Two toggles at each column's start, one for each neighbour, close and reopen the runs that span columns.
    seams = np.arange(1, width) * height
    seams = seams[np.searchsorted(toggles, seams, "right") % 2 == 1]
    toggles = np.sort(np.concatenate([toggles, seams, seams]))
    starts, stops = toggles[0::2], toggles[1::2]
    column = np.minimum(starts // height, width - 1)
    first, last = (np.ceil((column + side) * size[1] / width - 0.5).astype(np.int64) for side in (0, 1))
    copies = last - first
    x = np.arange(copies.sum()) + np.repeat(first - copies.cumsum() + copies, copies)
    rows = (np.ceil((ends - column * height) * size[0] / height - 0.5).astype(np.int64) for ends in (starts, stops))
    enlarged = np.concatenate([x * size[0] + np.repeat(y, copies) for y in rows])
    return encode_toggles(np.sort(enlarged), 1, size)[0]
