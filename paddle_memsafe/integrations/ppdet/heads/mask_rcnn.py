"""Mask R-CNN and Cascade Mask R-CNN: `MaskPostProcess`, and `paste_mask` for code that calls it directly.

`MaskPostProcess` is given `[N, 28, 28]` masks and their `[N, 6]` boxes and only pastes them, so it is replaced whole.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....log import warn_once
from ....masks import to_numpy
from ....masks.inputs import checked_size
from ....runtime import current, report_unprotected
from ....settings import Paste
from ...frameworks.paddle.protocols import Tensor
from ..checking import HeadResult, expect, head_patch
from ..pasting import POST_PROCESS, Instances, dense_output, mask_output, paste_mode, paste_patch
from ..small_inputs import BOXES, IMAGE, SCORES, noise, tensor

__all__ = ["PATCHES", "sample_batch"]


class _LastBatch(threading.local):
    """The last `origin_shape` tensor that this thread made, and the tensors that go with it."""

    origin_shape: Any = None
    bbox_num: Any = None
    im_shape: Any = None


def _get_pred(
    stock: Callable[..., Any], self: Any, bboxes: Tensor, bbox_num: Tensor, im_shape: Tensor, scale_factor: Tensor
) -> Any:
    """Note two facts that `MaskPostProcess`, which runs next, is not told."""
    result = stock(self, bboxes, bbox_num, im_shape, scale_factor)
    batch = current().state(_LastBatch)
    batch.origin_shape, batch.bbox_num, batch.im_shape = getattr(self, "origin_shape_list", None), bbox_num, im_shape
    return result


def _mask_post_process(
    stock: Callable[..., Any], self: Any, mask_out: Tensor, bboxes: Tensor, bbox_num: Tensor, origin_shape: Tensor
) -> HeadResult | None:
    if self.export_onnx:
        return None
    masks, boxes = to_numpy(mask_out), to_numpy(bboxes)[:, 2:]
    counts = to_numpy(bbox_num).reshape(-1)
    starts = np.cumsum(counts) - counts
    size_rows = to_numpy(origin_shape).astype(np.int64)
    if len(size_rows) == len(boxes) and counts.all():
        size_rows = size_rows[starts]  # the trainer passes a row per instance, which stock reads as a row per image
    expect(len(size_rows) >= len(counts), f"{len(size_rows)} image sizes for {len(counts)} images")
    sizes = [checked_size(row) for row in size_rows[: len(counts)]]

    # An image with no detection has a placeholder box, but no mask to go with it.
    mask_counts, input_sizes = _noted_batch(origin_shape) or (counts, [None] * len(counts))
    if mask_counts.any():  # otherwise the mask head returns a placeholder too
        expect(len(masks) == mask_counts.sum(), f"{len(masks)} masks for {mask_counts.sum()} boxes")
    if None in input_sizes and paste_mode() is Paste.CAP:
        warn_once("paste=cap cannot tell the network's input size here, so masks are pasted exactly, as by rle")

    images, first_mask = [], 0
    for start, count, mask_count, size, input_size in zip(starts, counts, mask_counts, sizes, input_sizes):
        image_masks = masks[first_mask : first_mask + count] if mask_count else np.zeros((count, 1, 1), np.float32)
        first_mask += mask_count
        images.append(Instances(image_masks, boxes[start : start + count], size, input_size))
    output = mask_output(images, self.binary_thresh, "int32", self.assign_on_cpu)
    return HeadResult(output, output, len(boxes), counts.tolist(), sizes)


def sample_batch(self: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Two images of different sizes, with a row of `origin_shape` for each image, which stock reads rightly."""
    rows = np.column_stack([np.zeros(len(BOXES)), SCORES, BOXES])
    counts, sizes = tensor([4, len(BOXES) - 4], "int32"), tensor([IMAGE, (80, 91)])
    return copy.copy(self), tensor(noise(len(BOXES), 28, 28)), tensor(rows), counts, sizes


def _noted_batch(origin_shape: Tensor) -> tuple[np.ndarray, list[tuple[int, int] | None]] | None:
    """Each image's number of real detections and its size inside the network, if `_get_pred` saw this batch."""
    batch = current().state(_LastBatch)
    if batch.origin_shape is not origin_shape:
        return None
    return to_numpy(batch.bbox_num), [checked_size(size) for size in to_numpy(batch.im_shape).round()]


def _forward_test(
    stock: Callable[..., Any],
    self: Any,
    body_feats: Sequence[Tensor],
    rois: Sequence[Tensor],
    rois_num: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Leave out images with no detection, on which Paddle 2.6 cannot distribute boxes over pyramid levels."""
    import paddle

    counts = to_numpy(rois_num) if len(rois_num) > 1 else np.ones(1)
    if counts.any() and not counts.all():
        keep = paddle.to_tensor(np.flatnonzero(counts))
        body_feats, rois_num = [paddle.gather(level, keep) for level in body_feats], paddle.gather(rois_num, keep)
    return stock(self, body_feats, rois, rois_num, *args, **kwargs)


def _paste_mask(
    stock: Callable[..., Any], masks: Tensor, boxes: Tensor, im_h: Any, im_w: Any, assign_on_cpu: bool = False
) -> HeadResult | None:
    """Callers expect dense probabilities, so only the sampling grid is saved: 4 bytes a pixel instead of 80."""
    import paddle

    if paddle.is_grad_enabled() and not (masks.stop_gradient and boxes.stop_gradient):
        report_unprotected(
            "paste_mask was called with gradients on, so stock code runs.", "Call it under paddle.no_grad()."
        )
        return None
    size = checked_size((im_h, im_w))
    dense = dense_output([Instances(to_numpy(masks)[:, 0], to_numpy(boxes), size)], None, "float32", assign_on_cpu)
    if dense.dtype != masks.dtype:
        dense = dense.astype(masks.dtype)
    return HeadResult(dense, dense, len(boxes), [len(boxes)], [size])


def _sample_paste(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return tensor(noise(len(BOXES), 1, 28, 28)), tensor(BOXES), *IMAGE


PATCHES = [
    paste_patch(
        "ppdet.modeling.heads.mask_head",
        "MaskHead.forward_test",
        "self body_feats rois rois_num ...",
        _forward_test,
        "batches that hold an image with no detection",
    ),
    paste_patch(
        POST_PROCESS,
        "BBoxPostProcess.get_pred",
        "self bboxes bbox_num im_shape scale_factor",
        _get_pred,
        "paste=cap, and batches that hold an image with no detection",
        uses="origin_shape_list",
    ),
    head_patch(
        POST_PROCESS,
        "MaskPostProcess.__call__",
        "self mask_out bboxes bbox_num origin_shape",
        _mask_post_process,
        "mask pasting in Mask R-CNN",
        sample_batch,
        uses="paste_mask binary_thresh export_onnx assign_on_cpu",
    ),
    head_patch(
        POST_PROCESS,
        "paste_mask",
        "masks boxes im_h im_w assign_on_cpu",
        _paste_mask,
        "direct calls of paste_mask",
        _sample_paste,
        uses="grid_sample",
    ),
]
