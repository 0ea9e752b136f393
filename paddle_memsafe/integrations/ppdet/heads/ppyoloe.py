"""PP-YOLOE's instance head: `PPYOLOEInsHead`.

After NMS, stock calls `process_mask_upsample` with `[C, h, w]` prototypes, `[N, C]` coefficients and `[N, 4]` boxes.
That gives N masks of the padded input's size, which stock resizes to the original image. Here stock runs with a
stand-in for that function, which notes those arguments and returns `[1, 1, 1]` zeros. It is also told not to rescale
the masks, and is given the scale factor as `im_shape`, so its blank mask for an image with no detection is one pixel.
Stock's boxes are kept, and the real function then makes the masks one at a time.

`Trainer.export` leaves `export_mode` set on the live model. From then on `post_process` hands over to
`export_post_process`, which takes the same steps but returns bool masks. Both are wrapped.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ....masks import to_numpy
from ....masks.inputs import checked_size
from ....masks.resized import just_above
from ....runtime.rewiring import global_of, with_globals
from ...frameworks.paddle.protocols import Tensor
from ..checking import HeadResult, call_on_copies, expect, head_patch
from ..pasting import Instances, blank_instance, is_placeholder, mask_output
from ..resizing import resized_instances
from ..small_inputs import BOXES, IMAGE, INPUT, SCORES, noise, tensor

__all__ = ["PATCHES"]


def _post_process(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> HeadResult | None:
    import paddle

    if getattr(self, "export_mode", False) and hasattr(self, "export_post_process"):
        return None
    # Stock rounds the original image's size on an NPU, and truncates it elsewhere.
    to_pixels = round if "npu" in paddle.device.get_all_custom_device_type() else int
    return _one_mask_at_a_time(to_pixels, stock, self, *args, **kwargs)


def _one_mask_at_a_time(
    to_pixels: Callable[[float], int],
    stock: Callable[..., Any],
    self: Any,
    head_outs: Sequence[Tensor],
    im_shape: Tensor,
    scale_factor: Tensor,
    infer_shape: Any = (640, 640),
    rescale: bool = True,
) -> HeadResult | None:
    import paddle

    if self.exclude_post_process or not rescale:
        return None
    noted = []

    def note_masks(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, shape: object) -> Any:
        noted.append((prototypes, coefficients, boxes.clone()))  # stock goes on to rescale the boxes in place
        return paddle.zeros([1, 1, 1])

    choose = with_globals(stock, process_mask_upsample=note_masks)
    boxes, counts, stock_masks, kept_indices = call_on_copies(
        choose, self, head_outs, scale_factor, scale_factor, infer_shape, False
    )
    if not len(boxes):  # `export_post_process` adds no placeholder, and so has nothing to enlarge
        return None

    # Stock resizes the padded masks to a rounded size, then cuts them to the image's size, which can lose a row.
    padded_size = checked_size([paddle.round(side / scale) for side, scale in zip(infer_shape, scale_factor[0])])
    height, width = (to_pixels(float(side)) for side in im_shape[0] / scale_factor[0])
    if not noted and is_placeholder(boxes):
        size = (height, width)
        instances: Iterator[Instances] = iter([blank_instance(size)])
    else:
        expect(len(noted) == 1, f"process_mask_upsample was called {len(noted)} times")
        prototypes, coefficients, input_boxes = noted[0]
        expect(_are_rescaled(boxes, input_boxes, scale_factor), "the boxes were changed after their masks were made")
        size = (min(height, padded_size[0]), min(width, padded_size[1]))
        make_masks = global_of(stock, "process_mask_upsample")
        masks = (
            make_masks(prototypes, coefficients[index : index + 1], input_boxes[index : index + 1], infer_shape)
            for index in range(len(input_boxes))
        )
        instances = (resized_instances(mask, padded_size, size) for mask in masks)
    expect(np.prod(stock_masks.shape) == 1, "the masks were resized although rescale was off")

    output = mask_output(instances, just_above(self.mask_thr_binary), to_numpy(stock_masks).dtype.name)
    return HeadResult((boxes, counts, output, kept_indices), output, len(boxes), [int(counts.sum())], [size])


def _are_rescaled(boxes: Tensor, input_boxes: Tensor, scale_factor: Tensor) -> bool:
    """Whether `[N, 6]` results hold the `[N, 4]` input boxes, in the same order, scaled to the original image."""
    scale_y, scale_x = to_numpy(scale_factor)[0]
    expected = to_numpy(input_boxes) / [scale_x, scale_y, scale_x, scale_y]
    found = to_numpy(boxes)[:, 2:]
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0.01, equal_nan=True)  # allows for AMP


def _sample(self: Any, head_outs: Sequence[Tensor], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """An anchor for each box. The values have few bits, so that their products are exact in a GPU's TF32 too."""
    count, classes, channels = len(BOXES), head_outs[0].shape[1], head_outs[2].shape[1]
    scale, padded, stride = np.divide(INPUT, IMAGE), [48, 64], 8
    scores = np.zeros((1, classes, count))
    scores[0, np.arange(count) % classes, np.arange(count)] = SCORES
    corners = BOXES * np.tile(scale[::-1], 2) / stride
    anchors = (corners[:, :2] + corners[:, 2:]) / 2
    distances = np.tile(anchors - corners[:, :2], 2)[None]
    coefficients = noise(1, channels, count, low=-8, high=8).round() / 16
    prototypes = noise(1, channels, *(side // 4 for side in padded), low=-256, high=256).round() / 128
    outputs = scores, distances, coefficients, prototypes, anchors, np.full((count, 1), stride)
    return copy.copy(self), [tensor(each) for each in outputs], tensor([INPUT]), tensor([scale]), padded


_patch = functools.partial(
    head_patch,
    "ppdet.modeling.heads.ppyoloe_ins_head",
    parameters="self head_outs im_shape scale_factor infer_shape rescale",
    protects="PP-YOLOE's instance masks",
    sample=_sample,
    uses="process_mask_upsample exclude_post_process mask_thr_binary",
    optional=True,
)
PATCHES = [
    _patch("PPYOLOEInsHead.post_process", wrapper=_post_process),
    _patch("PPYOLOEInsHead.export_post_process", wrapper=functools.partial(_one_mask_at_a_time, int)),
]
