"""What `TaskAlignedAssigner` and `ATSSAssigner` share. Both take boxes padded to `[B, n, 4]`, and give each anchor one."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from ....guards.chunks import MIN_BOXES, is_worth_chunking
from ...frameworks.paddle.protocols import Tensor
from .chunking import chunk_size, compare_once, count_saving

__all__ = ["Targets", "assign", "iou_of_pairs", "points_inside", "targets_of"]

_LEAST_MARGIN = 1e-9
_PER_BOX = ("gt_labels", "gt_bboxes", "pad_gt_mask", "gt_scores")


class Targets(NamedTuple):
    labels: Tensor
    """`[B, L]`"""
    boxes: Tensor
    """`[B, L, 4]`"""
    scores: Tensor
    """`[B, L, classes]`"""
    flat_index: Any
    """`[B, L]`, into the boxes of the whole batch."""


def assign(
    name: str, anchors: int, stock: Callable[..., Any], bounded: Callable[[Any, int], Targets], call: SimpleNamespace
) -> Any:
    """Answer a call of `stock`. `bounded(call, boxes in a chunk)` computes the targets."""
    import paddle

    batch, boxes = call.gt_bboxes.shape[:2]
    per_chunk = chunk_size(name, batch * anchors, call.gt_bboxes)
    if not is_worth_chunking(boxes, per_chunk):
        return stock(**vars(call))
    gives_index = getattr(call, "gt_segms", None) is not None
    use = (call.self, *(value is None for value in vars(call).values()))
    with paddle.no_grad():
        few = _with_first_boxes(call, 2 * MIN_BOXES)
        outputs = compare_once(use, lambda: stock(**vars(few)), lambda: bounded(few, MIN_BOXES)[: 3 + gives_index])
        targets = bounded(call, per_chunk)
    count_saving(name, batch * anchors * (boxes - per_chunk))
    # Release 2.6 also returns its mask of [B, n, L], which none of its code reads.
    return (*targets[:3], targets.flat_index if gives_index else None)[:outputs]


def _with_first_boxes(call: SimpleNamespace, count: int) -> SimpleNamespace:
    cut = {name: value[:, :count] for name in _PER_BOX if (value := getattr(call, name)) is not None}
    return SimpleNamespace(**{**vars(call), **cut})


def targets_of(call: SimpleNamespace, index: Tensor, is_positive: Tensor, classes: int) -> Targets:
    """From each anchor's box. The scores are one-hot, and all 0 for the background."""
    import paddle

    batch, boxes = call.gt_bboxes.shape[:2]
    flat_index = index + paddle.arange(batch, dtype=index.dtype).unsqueeze(-1) * boxes
    labels = call.gt_labels.flatten().gather(flat_index.flatten()).reshape(index.shape)
    labels = paddle.where(is_positive, labels, paddle.full_like(labels, call.bg_index))
    coordinates = call.gt_bboxes.reshape([-1, 4]).gather(flat_index.flatten()).reshape([*index.shape, 4])
    foreground = paddle.to_tensor([label for label in range(classes + 1) if label != call.bg_index])
    scores = paddle.nn.functional.one_hot(labels, classes + 1).index_select(foreground, axis=-1)
    return Targets(labels, coordinates, scores, flat_index)


def points_inside(points: Tensor, boxes: Tensor) -> Tensor:
    """`[B, c, L]`, with 1 where a point lies inside a box. Stock's own function takes half of an assigner's time."""
    x, y = points.unbind(-1)
    left, top, right, bottom = boxes.unsqueeze(2).unbind(-1)
    margin = (x - left).minimum(y - top).minimum(right - x).minimum(bottom - y)
    return (margin > _LEAST_MARGIN).astype(boxes.dtype)


def iou_of_pairs(batch_iou: Callable[..., Any], boxes: Tensor, predicted: Tensor) -> Tensor:
    """`[B, L]`, from two of `[B, L, 4]`. Each pair goes to the trainer's own function as an image with one box."""
    return batch_iou(boxes.reshape([-1, 1, 4]), predicted.reshape([-1, 1, 4])).reshape(boxes.shape[:2])
