"""SOLOv2: `SOLOv2Head.get_seg_single`.

Stock's `mask_nms` leaves N masks of `[h, w]`, a quarter of the padded input on each side. Stock enlarges them to the
input, removes the padding, and resizes them to `im_shape / scale_factor`. Here stock runs on a copy of the head whose
`mask_nms` notes the `[N, h, w]` masks and passes on only the first, with all N scores and labels. It is also given
`min(im_shape)` as the scale factor, so the "original image" is one pixel on its short side. Stock's labels and scores
are kept, and the noted masks are enlarged one at a time.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ....masks import to_numpy
from ....masks.inputs import checked_size
from ....masks.resized import just_above
from ...frameworks.paddle.protocols import Tensor
from ..checking import HeadResult, call_on_copies, expect, head_patch
from ..pasting import mask_output
from ..resizing import at_input_resolution, resized_instances
from ..small_inputs import IMAGE, INPUT, SCORES, noise, tensor

__all__ = ["PATCHES"]

_MASK_STRIDE = 4  # fixed in stock's code


def _get_seg_single(
    stock: Callable[..., Any],
    self: Any,
    cate_preds: Tensor,
    seg_preds: Tensor,
    kernel_preds: Tensor,
    featmap_size: Any,
    im_shape: Tensor,
    scale_factor: Tensor,
) -> HeadResult:
    noted = []

    def note_nms(*args: Any, **kwargs: Any) -> Any:
        masks, scores, labels = self.mask_nms(*args, **kwargs)
        noted.append((masks, to_numpy(scores)))
        return masks[:1].clone(), scores, labels

    head = copy.copy(self)
    vars(head)["mask_nms"] = note_nms  # not by assignment, which a Layer refuses if the attribute is a sublayer
    stock_masks, labels, scores = call_on_copies(
        stock, head, cate_preds, seg_preds, kernel_preds, featmap_size, im_shape, im_shape.min()
    )
    expect(len(noted) == 1, f"mask_nms was called {len(noted)} times for one image")
    masks, noted_scores = noted[0]
    expect(len(stock_masks) == 1, "the masks did not come from mask_nms")
    expect(np.array_equal(to_numpy(scores), noted_scores, equal_nan=True), "the scores were changed after mask_nms")

    input_size = to_numpy(im_shape).reshape(-1)[:2]
    size = checked_size((input_size / to_numpy(scale_factor).reshape(-1) + np.float32(0.5)).astype(int))
    instances = (
        resized_instances(at_input_resolution(masks[index : index + 1], _MASK_STRIDE, input_size), size)
        for index in range(len(masks))
    )
    output = mask_output(instances, just_above(self.mask_threshold), "uint8")
    return HeadResult((output, labels, scores), output, len(labels), [len(scores)], [size])


def _sample(
    self: Any, cate_preds: Tensor, seg_preds: Tensor, kernel_preds: Tensor, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    """The first cells of the grid hold an instance each. Each kernel picks a channel of noise as its mask."""
    count, cells = len(SCORES), [side // _MASK_STRIDE + 1 for side in INPUT]
    scores, kernels = np.zeros(cate_preds.shape, np.float32), np.zeros(kernel_preds.shape, np.float32)
    instances = np.arange(count)
    scores[instances, instances % scores.shape[1]] = SCORES
    kernels[instances, instances % kernels.shape[1]] = 1
    features = tensor(noise(1, kernels.shape[1], *cells, low=-3, high=3))
    return (
        copy.copy(self),
        tensor(scores),
        features,
        tensor(kernels),
        cells,
        tensor(INPUT),
        tensor([INPUT[0] / IMAGE[0]]),
    )


PATCHES = [
    head_patch(
        "ppdet.modeling.heads.solov2_head",
        "SOLOv2Head.get_seg_single",
        "self cate_preds seg_preds kernel_preds featmap_size im_shape scale_factor",
        _get_seg_single,
        "SOLOv2's masks",
        _sample,
        uses="mask_nms interpolate mask_threshold",
    )
]
