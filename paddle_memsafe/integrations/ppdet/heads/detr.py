"""Mask RT-DETR and Mask DINO: `DETRPostProcess`.

Stock takes `[B, Q, 4]` boxes, `[B, Q, classes]` logits and `[B, Q, h, w]` mask logits for Q queries. It chooses K of
them for each image and enlarges their masks, but does not say which it chose. So it runs twice here, on a copy of
itself with `with_mask` off. The first run gives the real `[B * K, 6]` boxes. The second has the same logits, and so
makes the same choice, but its boxes are points whose position encodes the query's index, in an image of 1x1 pixels.
The points that come back name the chosen queries, whose masks are then enlarged one at a time.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ....masks import to_numpy
from ....masks.inputs import checked_size
from ....masks.resized import just_above, mean_probability
from ...frameworks.paddle.protocols import Tensor
from ..checking import HeadResult, call_on_copies, expect, head_patch
from ..pasting import POST_PROCESS, Instances, mask_output
from ..resizing import at_input_resolution, resized_instances
from ..small_inputs import IMAGE, INPUT, noise, tensor

__all__ = ["PATCHES"]

_STRIDE_IN_2_7 = 4  # fixed in that release's code; later ones have `mask_stride`


def _post_process(
    stock: Callable[..., Any],
    self: Any,
    head_out: Sequence[Tensor],
    im_shape: Tensor,
    scale_factor: Tensor,
    pad_shape: Tensor,
) -> HeadResult | None:
    import paddle

    if not self.with_mask:
        return None
    query_boxes, logits, query_masks = head_out
    boxes_only = copy.copy(self)
    boxes_only.with_mask = False
    boxes, counts, _ = call_on_copies(stock, boxes_only, (query_boxes, logits, None), im_shape, scale_factor, pad_shape)
    chosen_queries = _chosen_queries(stock, boxes_only, logits, pad_shape, boxes)

    input_sizes = to_numpy(im_shape)
    sizes = [checked_size(size) for size in np.floor(input_sizes / to_numpy(scale_factor) + np.float32(0.5))]
    stride, logit_threshold = _input_stride(self), _logit(self.mask_threshold)
    mask_scores = []

    def instances() -> Iterator[Instances]:
        for image, queries in enumerate(chosen_queries):
            image_masks, size = query_masks[image], sizes[image]
            for query in queries:
                mask: Tensor | np.ndarray = image_masks[query : query + 1]
                if stride:
                    mask = at_input_resolution(mask, stride, input_sizes[image])
                instance = resized_instances(mask, size)
                if self.use_avg_mask_score:
                    mask_scores.append(mean_probability(instance.masks[0], instance.boxes[0], size, logit_threshold))
                yield instance

    output = mask_output(instances(), just_above(logit_threshold), "int32")
    if self.use_avg_mask_score:
        boxes[:, 1] = boxes[:, 1] * paddle.to_tensor(mask_scores, boxes.dtype)
    return HeadResult((boxes, counts, output), output, len(boxes), to_numpy(counts).reshape(-1).tolist(), sizes)


def _chosen_queries(
    stock: Callable[..., Any], boxes_only: Any, logits: Tensor, pad_shape: Tensor, real_boxes: Tensor
) -> list[list[int]]:
    """For each image, the index of the query behind each of its boxes in `real_boxes`."""
    import paddle

    batch, queries, _ = logits.shape
    # Query i is the point x = y = (i + 0.5) / Q. That is inside the image, so clipping leaves it alone.
    points = np.zeros((batch, queries, 4), np.float32)
    points[..., :2] = (np.arange(queries)[:, None] + 0.5) / queries
    unscaled = copy.copy(boxes_only)
    unscaled.bbox_decode_type = "origin"
    ones = paddle.ones([batch, 2])
    boxes, _, _ = call_on_copies(stock, unscaled, (paddle.to_tensor(points), logits, None), ones, ones, pad_shape)

    rows = to_numpy(boxes)  # label, score, x0, y0, x1, y1
    same_choice = np.array_equal(rows[:, :2], to_numpy(real_boxes)[:, :2], equal_nan=True)
    expect(same_choice, "the choice of queries depends on their boxes")
    positions = rows[:, 2:] * queries - 0.5
    indices = positions[:, :1].round()
    expect(np.abs(positions - indices).max() < 0.01, "the boxes are not simply scaled to the image")
    return indices.astype(int).reshape(batch, -1).tolist()


def _input_stride(post_process: Any) -> int | None:
    """By how much stock enlarges a mask to remove the input's padding, or None if it resizes to the image directly."""
    if not hasattr(post_process, "mask_stride"):
        return _STRIDE_IN_2_7
    return post_process.mask_stride if post_process.bbox_decode_type == "pad" else None


def _logit(probability: float) -> float:
    probability = min(max(probability, 1e-12), 1 - 1e-12)
    return math.log(probability / (1 - probability))


def _sample(self: Any, head_out: Sequence[Tensor], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    small = copy.copy(self)
    small.num_top_queries = 6
    queries, classes = 8 * (1 + getattr(self, "dual_groups", 0)), head_out[1].shape[-1]
    stride = _input_stride(self) or _STRIDE_IN_2_7
    cells = [side // stride + 1 for side in INPUT]
    boxes, logits = noise(1, queries, 4, low=0.1, high=0.9), noise(1, queries, classes, low=-3, high=3)
    outputs = tensor(boxes), tensor(logits), tensor(noise(1, queries, *cells, low=-3, high=3))
    return small, outputs, tensor([INPUT]), tensor([np.divide(INPUT, IMAGE)]), tensor(np.multiply(cells, stride))


PATCHES = [
    head_patch(
        POST_PROCESS,
        "DETRPostProcess.__call__",
        "self head_out im_shape scale_factor pad_shape",
        _post_process,
        "the masks of Mask RT-DETR and Mask DINO",
        _sample,
        uses="with_mask bbox_decode_type interpolate _mask_postprocess",
        optional=True,
    )
]
