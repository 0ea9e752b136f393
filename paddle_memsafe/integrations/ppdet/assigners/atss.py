"""`ATSSAssigner`, which PP-YOLOE, PicoDet and TOOD use in their first epochs."""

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

_MODULE = "ppdet.modeling.assigners.atss_assigner"


def _forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(stock, *args, **kwargs)
    return assign("ATSSAssigner", call.anchor_bboxes.shape[0], stock, _bounded, call)


def _bounded(call: SimpleNamespace, per_chunk: int) -> Targets:
    """An anchor with several claims goes to the box with the highest IoU; with `sm_use`, among those that claim it."""
    import paddle

    assigner, helpers = call.self, sys.modules[_MODULE]
    batch, anchors = call.gt_bboxes.shape[0], call.anchor_bboxes.shape[0]
    centres = helpers.bbox_center(call.anchor_bboxes)
    claims, highest_iou, forced = Claims(), BestBox(), Claims()
    for chunk in chunks_of(call.gt_bboxes.shape[1], per_chunk):
        boxes, is_real = call.gt_bboxes[:, chunk], call.pad_gt_mask[:, chunk]
        ious = helpers.iou_similarity(boxes.reshape([-1, 4]), call.anchor_bboxes).reshape([batch, -1, anchors])
        offsets = helpers.bbox_center(boxes.reshape([-1, 4])).unsqueeze(1) - centres.unsqueeze(0)
        distances = offsets.norm(2, axis=-1).reshape(ious.shape)
        is_near, nearest = assigner._gather_topk_pyramid(distances, call.num_anchors_list, is_real)
        mask = _above_threshold(ious, is_near, nearest) * points_inside(centres, boxes) * is_real
        claims.add(mask, chunk)
        highest_iou.add(ious * mask if assigner.sm_use else ious, chunk)
        if assigner.force_gt_matching:
            forced.add(helpers.compute_max_iou_gt(ious) * is_real, chunk)

    index, is_positive = paddle.where(claims.count > 1, highest_iou.index, claims.index), claims.count > 0
    if assigner.force_gt_matching:  # an anchor that is the best of exactly one box goes to that box
        index = paddle.where(forced.count == 1, forced.index, index)
        is_positive = is_positive.logical_or(forced.count == 1)
    targets = targets_of(call, index, is_positive, assigner.num_classes)
    if call.pred_bboxes is not None:
        weights = iou_of_pairs(helpers.batch_iou_similarity, targets.boxes, call.pred_bboxes)
    elif call.gt_scores is not None:
        weights = call.gt_scores.flatten().gather(targets.flat_index.flatten()).reshape(index.shape)
    else:
        return targets
    weights = paddle.where(is_positive, weights, paddle.zeros_like(weights))
    return targets._replace(scores=targets.scores * weights.unsqueeze(-1))


def _above_threshold(ious: Tensor, is_near: Tensor, nearest: Tensor) -> Tensor:
    """Of the anchors nearest to a box, those whose IoU is over their mean by a standard deviation."""
    import paddle

    near_ious = ious * is_near
    sampled = paddle.index_sample(near_ious.flatten(0, 1), nearest.flatten(0, 1)).reshape(nearest.shape)
    threshold = sampled.mean(axis=-1, keepdim=True) + sampled.std(axis=-1, keepdim=True)
    return is_near * (near_ious > threshold).astype(is_near.dtype)


PATCH = Patch(
    _MODULE,
    "ATSSAssigner.forward",
    "self anchor_bboxes num_anchors_list gt_labels gt_bboxes pad_gt_mask bg_index gt_scores pred_bboxes",
    _forward,
    "label assignment with many boxes",
    when_on("targets"),
    uses="iou_similarity bbox_center _gather_topk_pyramid sm_use force_gt_matching compute_max_iou_gt",
    guard=Protection.ASSIGNMENT,
    in_model=True,
)
