"""QueryInst: `SparsePostProcess`.

For each image, stock chooses N instances and calls `paste_mask` with their `[N, 1, 28, 28]` masks and `[N, 4]` boxes,
which returns `[N, height, width]`. Here stock runs with a stand-in for `paste_mask`, which notes those arguments and
returns `[N, 1, 1]` zeros. Stock's boxes are kept, and the noted masks are pasted in place of its one-pixel ones.
Stock gets one image at a time, because it cannot join the masks of images of different sizes.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ....masks import to_numpy
from ....masks.inputs import checked_size
from ....runtime.rewiring import with_globals
from ...frameworks.paddle.protocols import Tensor
from ..checking import HeadResult, call_on_copies, expect, head_patch
from ..pasting import POST_PROCESS, Instances, blank_instance, is_placeholder, mask_output
from ..small_inputs import BOXES, IMAGE, noise, tensor

__all__ = ["PATCHES"]


def _post_process(
    stock: Callable[..., Any],
    self: Any,
    scores: Tensor,
    bboxes: Tensor,
    scale_factor: Tensor,
    ori_shape: Tensor,
    masks: Tensor | None = None,
) -> HeadResult | None:
    import paddle

    if masks is None:
        return None
    proposals = len(masks) // len(scores)
    per_image = []
    for index in range(len(scores)):
        inputs = [batch[index : index + 1] for batch in (scores, bboxes, scale_factor, ori_shape)]
        inputs.append(masks[index * proposals : (index + 1) * proposals])
        per_image.append(_choose_instances(stock, self, *inputs))
    box_parts, count_parts, images = zip(*per_image)
    boxes, counts = paddle.concat(box_parts), paddle.concat(count_parts)
    output = mask_output(images, self.binary_thresh, "uint8", self.assign_on_cpu)
    sizes = [checked_size(size) for size in to_numpy(ori_shape)]
    return HeadResult((boxes, counts, output), output, len(boxes), counts.tolist(), sizes)


def _choose_instances(
    stock: Callable[..., Any],
    self: Any,
    scores: Tensor,
    bboxes: Tensor,
    scale_factor: Tensor,
    ori_shape: Tensor,
    masks: Tensor,
) -> tuple[Tensor, Tensor, Instances]:
    """For a batch of one image: stock's `[N, 6]` boxes, its `[1]` count, and the masks that it would have pasted."""
    import paddle

    noted: list[Instances] = []
    scale_x, scale_y = to_numpy(scale_factor)[0, :2]

    def note_paste(small_masks: Tensor, boxes: Tensor, height: Any, width: Any, assign_on_cpu: bool = False) -> Any:
        size = checked_size((height, width))
        input_size = checked_size(np.round([size[0] * scale_y, size[1] * scale_x]))
        noted.append(Instances(to_numpy(small_masks)[:, 0], to_numpy(boxes), size, input_size))
        return paddle.zeros([len(small_masks), 1, 1])

    choose = with_globals(stock, paste_mask=note_paste)
    boxes, count, stock_masks = call_on_copies(choose, self, scores, bboxes, scale_factor, ori_shape, masks)
    if not noted and is_placeholder(boxes):
        return boxes, count, blank_instance(ori_shape[0])
    expect(len(noted) == 1, f"paste_mask was called {len(noted)} times for one image")
    expect(list(stock_masks.shape[1:]) == [1, 1], "the masks were resized after paste_mask")
    expect(np.array_equal(to_numpy(boxes)[:, 2:], noted[0].boxes), "the boxes were changed after paste_mask")
    return boxes, count, noted[0]


def _sample(self: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    small, count = copy.copy(self), len(BOXES)
    small.num_proposals, small.num_classes = count, 2
    scores, masks = noise(1, count, 2, low=-3, high=3), noise(count, 2, 28, 28, low=-2, high=2)
    return small, tensor(scores), tensor([BOXES / 2]), tensor([[0.5] * 4]), tensor([IMAGE], "int32"), tensor(masks)


PATCHES = [
    head_patch(
        POST_PROCESS,
        "SparsePostProcess.__call__",
        "self scores bboxes scale_factor ori_shape masks",
        _post_process,
        "QueryInst's masks",
        _sample,
        uses="paste_mask binary_thresh assign_on_cpu",
    )
]
