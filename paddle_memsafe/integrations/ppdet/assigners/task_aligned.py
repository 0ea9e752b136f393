"""`TaskAlignedAssigner`, of PP-YOLOE, PicoDet and TOOD."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ....guards.chunks import chunks_of
from ....runtime import Patch, when_on
from ....terms import Protection
from ...frameworks.paddle.protocols import Tensor
from .chunking import BestBox, Claims, arguments_of
from .padded import Targets, assign, iou_of_pairs, points_inside, targets_of

__all__ = ["PATCH"]

_MODULE = "ppdet.modeling.assigners.task_aligned_assigner"


def _forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(stock, *args, **kwargs)
    return assign("TaskAlignedAssigner", call.pred_scores.shape[1], stock, _bounded, call)


def _bounded(call: SimpleNamespace, per_chunk: int) -> Targets:
    """Each box claims its best aligned anchors. An anchor with several claims goes to the box with the highest IoU."""
    import paddle

    assigner, helpers = call.self, sys.modules[_MODULE]
    batch, anchors, classes = call.pred_scores.shape
    scores_by_class = call.pred_scores.transpose([0, 2, 1]).reshape([-1, anchors])
    rows = call.gt_labels.squeeze(-1).astype("int64") + paddle.arange(batch, dtype="int64").unsqueeze(-1) * classes

    claims, highest_iou, claimed = Claims(), BestBox(), None
    for chunk in chunks_of(call.gt_bboxes.shape[1], per_chunk):
        boxes, is_real = call.gt_bboxes[:, chunk], call.pad_gt_mask[:, chunk]
        ious = helpers.batch_iou_similarity(boxes, call.pred_bboxes)
        scores = scores_by_class.gather(rows[:, chunk].flatten()).reshape(ious.shape)
        aligned = scores.pow(assigner.alpha) * ious.pow(assigner.beta)
        if assigner.is_close_gt:
            is_inside = helpers.is_close_gt(call.anchor_points, boxes, call.num_anchors_list)
        else:
            is_inside = points_inside(call.anchor_points, boxes)
        mask = helpers.gather_topk_anchors(aligned * is_inside, assigner.topk, topk_mask=is_real) * is_inside * is_real
        claims.add(mask, chunk)
        highest_iou.add(ious, chunk, aligned)
        claimed_here = (aligned * mask).max(axis=-2)  # the alignment with the box that claims it
        claimed = claimed_here if claimed is None else paddle.maximum(claimed, claimed_here)

    is_contested, is_positive = claims.count > 1, claims.count > 0
    targets = targets_of(call, paddle.where(is_contested, highest_iou.index, claims.index), is_positive, classes)
    aligned = paddle.where(is_contested, highest_iou.extra, claimed)
    ious = iou_of_pairs(helpers.batch_iou_similarity, targets.boxes, call.pred_bboxes)
    ious = ious * is_positive.astype(ious.dtype)
    # A box's anchors are scaled so that the best aligned of them gets the highest IoU among them.
    most_aligned, most_iou = (_highest_of_same_box(values, targets.flat_index) for values in (aligned, ious))
    # Stock's division broadcasts, and on a CPU that rounds differently from one of equal shapes.
    shares = (paddle.stack([aligned, aligned], axis=-1) / (most_aligned + assigner.eps).unsqueeze(-1))[..., 0]
    scaled = shares * most_iou
    return targets._replace(scores=targets.scores * scaled.unsqueeze(-1))


def _highest_of_same_box(values: Tensor, flat_index: Tensor) -> Tensor:
    """For each anchor, the highest value among the anchors that have its box."""
    import paddle

    boxes = flat_index.flatten()
    order = boxes.argsort()
    with paddle.amp.auto_cast(enable=False):
        highest = paddle.geometric.segment_max(values.astype("float32").flatten().gather(order), boxes.gather(order))
        return highest.gather(boxes).reshape(values.shape).astype(values.dtype)


PATCH = Patch(
    _MODULE,
    "TaskAlignedAssigner.forward",
    "self pred_scores pred_bboxes anchor_points num_anchors_list gt_labels gt_bboxes pad_gt_mask bg_index ...",
    _forward,
    "label assignment with many boxes",
    when_on("targets"),
    uses="batch_iou_similarity is_close_gt check_points_inside_bboxes gather_topk_anchors compute_max_iou_anchor",
    guard=Protection.ASSIGNMENT,
    in_model=True,
)
