"""`MaskPostProcess` (Mask R-CNN and Cascade Mask R-CNN), and `paste_mask` for code that calls it directly."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import MemSafeError, warn_once
from ...masks import to_numpy
from ...masks.inputs import checked_size
from .. import state
from .pasting import POST_PROCESS, Instances, dense_output, mask_output, paste_patch

__all__ = ["PATCHES"]

_batches: dict[int, tuple[Any, Any, Any]] = {}
"""By thread: the last `origin_shape` tensor made, and the detection counts and input sizes that go with it."""


def _get_pred(
    stock: Callable[..., Any], self: Any, bboxes: Any, bbox_num: Any, im_shape: Any, scale_factor: Any
) -> Any:
    """Note two facts that `MaskPostProcess`, which runs next, is not told."""
    result = stock(self, bboxes, bbox_num, im_shape, scale_factor)
    _batches[threading.get_ident()] = (getattr(self, "origin_shape_list", None), bbox_num, im_shape)
    return result


def _mask_post_process(
    stock: Callable[..., Any], self: Any, mask_out: Any, bboxes: Any, bbox_num: Any, origin_shape: Any
) -> Any:
    if self.export_onnx:
        return stock(self, mask_out, bboxes, bbox_num, origin_shape)
    masks, boxes, sizes = to_numpy(mask_out), to_numpy(bboxes)[:, 2:], to_numpy(origin_shape).astype(np.int64)
    counts = to_numpy(bbox_num).reshape(-1)
    starts = np.cumsum(counts) - counts
    noted, *batch = _batches.pop(threading.get_ident(), (None,))
    found, input_sizes = map(to_numpy, batch if noted is origin_shape else (counts, []))
    if len(sizes) == len(boxes) and counts.all():
        sizes = sizes[starts]  # the trainer passes a row per instance, which stock reads as a row per image
    if len(sizes) < len(counts) or len(boxes) != counts.sum() or len(masks) < found.sum():
        raise MemSafeError(f"MaskPostProcess got {len(masks)} masks, {len(boxes)} boxes and {len(sizes)} image sizes "
                           f"for bbox_num {counts.tolist()}")  # fmt: skip
    if not len(input_sizes) and state.settings().paste == "cap":
        warn_once("paste=cap cannot tell the network's input size here, so masks are pasted exactly, as by rle")

    images, first = [], 0
    for index, (start, count) in enumerate(zip(starts, counts)):
        # An image with no detection has a placeholder box, but no mask to go with it.
        own = masks[first : first + count] if found[index] else np.zeros((count, 1, 1), np.float32)
        first += found[index]
        input_size = checked_size(input_sizes[index].round()) if len(input_sizes) else None
        images.append(Instances(own, boxes[start : start + count], checked_size(sizes[index]), input_size))
    return mask_output(images, self.binary_thresh, "int32", self.assign_on_cpu)


def _forward_test(
    stock: Callable[..., Any], self: Any, body_feats: Any, rois: Any, rois_num: Any, *args: Any, **kwargs: Any
) -> Any:
    """Leave out images with no detection, on which Paddle 2.6 cannot distribute boxes over pyramid levels."""
    import paddle

    counts = to_numpy(rois_num) if len(rois_num) > 1 else np.ones(1)
    if counts.any() and not counts.all():
        keep = paddle.to_tensor(np.flatnonzero(counts))
        body_feats, rois_num = [paddle.gather(level, keep) for level in body_feats], paddle.gather(rois_num, keep)
    return stock(self, body_feats, rois, rois_num, *args, **kwargs)


def _paste_mask(
    stock: Callable[..., Any], masks: Any, boxes: Any, im_h: Any, im_w: Any, assign_on_cpu: bool = False
) -> Any:
    """Callers expect dense probabilities, so only the sampling grid is saved: 4 bytes a pixel instead of 80."""
    import paddle

    if paddle.is_grad_enabled() and not (masks.stop_gradient and boxes.stop_gradient):
        warn_once("paste_mask was called with gradients on, so stock code runs. Call it under paddle.no_grad().")
        return stock(masks, boxes, im_h, im_w, assign_on_cpu)
    image = Instances(to_numpy(masks)[:, 0], to_numpy(boxes), checked_size((im_h, im_w)))
    dense = dense_output([image], None, "float32", assign_on_cpu)
    return dense if dense.dtype == masks.dtype else dense.astype(masks.dtype)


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
    paste_patch(
        POST_PROCESS,
        "MaskPostProcess.__call__",
        "self mask_out bboxes bbox_num origin_shape",
        _mask_post_process,
        "mask pasting in Mask R-CNN",
        uses="paste_mask binary_thresh export_onnx assign_on_cpu",
    ),
    paste_patch(
        POST_PROCESS,
        "paste_mask",
        "masks boxes im_h im_w assign_on_cpu",
        _paste_mask,
        "direct calls of paste_mask",
        uses="grid_sample",
    ),
]
