"""`label_box`, which matches anchors and proposals to one image's boxes in the R-CNN family and RetinaNet."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ....guards.chunks import MIN_BOXES, chunks_of, is_worth_chunking
from ....runtime import Patch, when_on
from ....terms import Protection
from ...frameworks.paddle.protocols import Tensor
from .chunking import BestBox, arguments_of, chunk_size, compare_once, count_saving

__all__ = ["PATCH"]

_MODULE = "ppdet.modeling.proposal_generator.target"
# Among up to 64 boxes, stock's `topk` on a CPU breaks ties in an order that chunks cannot follow. Among more, the first wins.
_FEWEST_BOXES = 65
_COMPARED_ANCHORS = 2000


def _label_box(stock: Callable[..., Any], anchors: Tensor, gt_boxes: Tensor, *args: Any, **kwargs: Any) -> Any:
    import paddle

    boxes, per_chunk = gt_boxes.shape[0], chunk_size("label_box", anchors.shape[0], anchors)
    if boxes < _FEWEST_BOXES or not is_worth_chunking(boxes, per_chunk):
        return stock(anchors, gt_boxes, *args, **kwargs)
    call = arguments_of(stock, anchors, gt_boxes, *args, **kwargs)
    with paddle.no_grad():
        few = _small_part(call)
        compare_once((stock, call.allow_low_quality), lambda: stock(**vars(few)), lambda: _bounded(few, MIN_BOXES))
        count_saving("label_box", anchors.shape[0] * (boxes - per_chunk))
        return _bounded(call, per_chunk)


def _small_part(call: SimpleNamespace) -> SimpleNamespace:
    step = max(1, call.anchors.shape[0] // _COMPARED_ANCHORS)
    part = {"anchors": call.anchors[::step], "gt_boxes": call.gt_boxes[:_FEWEST_BOXES]}
    if call.is_crowd is not None:
        part["is_crowd"] = call.is_crowd[:_FEWEST_BOXES]
    return SimpleNamespace(**{**vars(call), **part})


def _bounded(call: SimpleNamespace, per_chunk: int) -> tuple[Any, Any]:
    """Each anchor's box, and its label: 1 for an object, 0 for background, -1 to be ignored."""
    import paddle

    anchors, overlaps = call.anchors, sys.modules[_MODULE].bbox_overlaps
    crowds: Any = [] if call.is_crowd is None else paddle.nonzero(call.is_crowd)
    if len(crowds) == len(call.gt_boxes):
        return paddle.zeros([len(anchors)], "int64"), paddle.zeros([len(anchors)], "int32")
    is_in_crowd = None
    if len(crowds) and call.ignore_thresh > 0:
        in_crowds = BestBox()
        for chunk in chunks_of(len(crowds), per_chunk):
            in_crowds.add(overlaps(call.gt_boxes.gather(crowds[chunk, 0]), anchors), chunk)
        is_in_crowd = in_crowds.value > call.ignore_thresh

    best, is_best_of_a_box = BestBox(), paddle.zeros([len(anchors)], "bool")
    for chunk in chunks_of(len(call.gt_boxes), per_chunk):
        ious = overlaps(call.gt_boxes[chunk], anchors)
        if is_in_crowd is not None:
            ious = _ignoring(ious, is_in_crowd)
        if len(crowds):
            ious = _ignoring(ious, call.is_crowd[chunk].reshape([-1, 1]))
        best.add(ious, chunk)
        if call.allow_low_quality:
            is_best = (ious > 0).logical_and(ious == ious.max(axis=1, keepdim=True))
            is_best_of_a_box = is_best_of_a_box.logical_or(is_best.any(axis=0))

    is_object = (best.value >= call.positive_overlap).logical_or(is_best_of_a_box)
    is_background = (best.value > -1).logical_and(best.value < call.negative_overlap)
    return best.index, paddle.where(is_object, is_object.astype("int32"), is_background.astype("int32") - 1)


def _ignoring(ious: Tensor, mask: Tensor) -> Tensor:
    """-1 where the mask is set."""
    mask = mask.astype(ious.dtype)
    return ious * (1 - mask) - mask


PATCH = Patch(
    _MODULE,
    "label_box",
    "anchors gt_boxes positive_overlap negative_overlap allow_low_quality ignore_thresh is_crowd assign_on_cpu",
    _label_box,
    "label assignment with many boxes",
    when_on("targets"),
    uses="bbox_overlaps topk",
    guard=Protection.ASSIGNMENT,
    in_model=True,
)
