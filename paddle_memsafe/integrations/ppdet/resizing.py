"""Steps shared by the heads that resize whole-image masks, where Mask R-CNN pastes into boxes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...masks import to_numpy
from ...masks.resized import as_paste
from .pasting import Instances

__all__ = ["at_input_resolution", "resized_instances"]


def resized_instances(masks: Any, size: tuple[int, int], kept: tuple[int, int] | None = None) -> Instances:
    """`[N, h, w]` masks that are to be resized to `size`, and then cut to their top left `kept` rows and columns."""
    masks = to_numpy(masks)
    padded_masks, boxes = as_paste(masks, size)
    return Instances(padded_masks, boxes, kept or size, masks.shape[1:])


def at_input_resolution(mask: Any, stride: int, input_size: Any) -> np.ndarray:
    """A `[1, h, w]` tensor enlarged `stride` times, then cut to `input_size` to remove the batch's padding."""
    import paddle

    size = [side * stride for side in mask.shape[1:]]
    enlarged = paddle.nn.functional.interpolate(mask.unsqueeze(0), size, mode="bilinear")
    return to_numpy(enlarged)[0, :, : int(input_size[0]), : int(input_size[1])]
