"""`HungarianMatcher`, of the DETR family.

Stock prices every query of the batch against every box of the batch, then uses only the pairs within one image. Here
stock's own code prices one image's queries against one chunk of its boxes, and hands the costs over unsolved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ....guards.chunks import chunks_of, is_worth_chunking
from ....runtime import Patch, when_on
from ....runtime.rewiring import global_of, with_globals
from ....terms import Protection
from ...frameworks.paddle.protocols import Tensor
from .chunking import arguments_of, chunk_size, count_saving

__all__ = ["PATCH"]


def _forward(
    stock: Callable[..., Any],
    self: Any,
    boxes: Tensor,
    logits: Tensor,
    gt_bbox: Sequence[Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    import paddle

    batch, queries = boxes.shape[:2]
    per_chunk = chunk_size("HungarianMatcher", queries, boxes)
    if not is_worth_chunking(batch * sum(map(len, gt_bbox)), per_chunk):
        return stock(self, boxes, logits, gt_bbox, *args, **kwargs)
    call = arguments_of(stock, self, boxes, logits, gt_bbox, *args, **kwargs)
    has_masks = getattr(self, "with_mask", False)
    points = paddle.rand([batch, 1, self.num_sample_points, 2]) if has_masks else None  # stock's one random draw
    solve, matches = global_of(stock, "linear_sum_assignment"), []
    for image in range(batch):
        costs = np.empty((queries, len(gt_bbox[image])), np.float32)
        for chunk in chunks_of(len(gt_bbox[image]), per_chunk):
            costs[:, chunk] = _costs(stock, call, image, chunk, points)
        matches.append(tuple(paddle.to_tensor(indices, dtype="int64") for indices in solve(costs)))
    count_saving("HungarianMatcher", queries * (batch * sum(map(len, gt_bbox)) - per_chunk))
    return matches


def _costs(stock: Callable[..., Any], call: SimpleNamespace, image: int, chunk: slice, points: Any) -> np.ndarray:
    import paddle

    class PaddleWithDrawnPoints:
        def __getattr__(self, name: str) -> Any:
            return getattr(paddle, name)

        def rand(self, shape: object) -> Any:
            return points[image : image + 1]

    def keep(costs: np.ndarray) -> tuple[list[int], list[int]]:
        kept.append(costs)
        return [0], [0]

    kept: list[np.ndarray] = []
    part = dict(vars(call))
    for name, value in vars(call).items():
        if name in ("boxes", "logits", "masks") and value is not None:
            part[name] = value[image : image + 1]
        elif name in ("gt_bbox", "gt_class", "gt_mask") and value is not None:
            part[name] = [value[image][chunk]]
    with paddle.no_grad():
        with_globals(stock, linear_sum_assignment=keep, paddle=PaddleWithDrawnPoints())(**part)
    return kept[0]


PATCH = Patch(
    "ppdet.modeling.transformers.matchers",
    "HungarianMatcher.forward",
    "self boxes logits gt_bbox gt_class ...",
    _forward,
    "label assignment with many boxes",
    when_on("targets"),
    uses="linear_sum_assignment",
    guard=Protection.ASSIGNMENT,
    in_model=True,
)
