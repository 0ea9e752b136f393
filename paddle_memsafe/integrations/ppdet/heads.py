"""QueryInst, SOLOv2, Mask RT-DETR and the PP-YOLOE instance head.

Each wrapper lets stock pick the instances, and so stays right as that code changes, but steers it away from the last
step, which enlarges the masks. That step is then done by `mask_output`, an instance at a time.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...masks import to_numpy
from ...masks.inputs import checked_size
from ...masks.resized import as_paste, just_above, mean_probability
from ..patching import rebound, swapped
from .pasting import POST_PROCESS, Instances, mask_output, paste_patch

__all__ = ["PATCHES"]


def _nothing(size: Any) -> Instances:
    """The one blank mask that stock returns for an image with no detection."""
    return Instances(np.zeros((1, 1, 1), np.float32), np.zeros((1, 4)), checked_size(size))


def _resized(masks: Any, size: tuple[int, int], kept: tuple[int, int] | None = None) -> Instances:
    """`[N, h, w]` masks resized to `size`, of which the top left `kept` is returned."""
    masks = to_numpy(masks)
    return Instances(*as_paste(masks, size), kept or size, masks.shape[1:])


def _unpadded(masks: Any, index: int, stride: int, input_size: Any) -> Any:
    """One of `[N, h, w]` masks at the network's input resolution, without the batch's padding."""
    import paddle

    size = [side * stride for side in masks.shape[1:]]
    mask = paddle.nn.functional.interpolate(masks[index : index + 1].unsqueeze(0), size, mode="bilinear")
    return to_numpy(mask)[0, :, : int(input_size[0]), : int(input_size[1])]


def _sparse(
    stock: Callable[..., Any], self: Any, scores: Any, bboxes: Any, scale_factor: Any, ori_shape: Any, masks: Any = None
) -> Any:
    import paddle

    if masks is None:
        return stock(self, scores, bboxes, scale_factor, ori_shape)
    images: list[Instances] = []
    results: list[Any] = []
    per_image = len(masks) // len(scores)

    def note(small: Any, boxes: Any, height: Any, width: Any, *_: Any) -> Any:
        size = checked_size((height, width))
        input_size = checked_size(np.round(np.multiply(size, to_numpy(scale_factor[len(results)])[1::-1])))
        images.append(Instances(to_numpy(small)[:, 0], to_numpy(boxes), size, input_size))
        return paddle.zeros([len(small), 1, 1])

    # An image at a time, because stock cannot join the masks of images of different sizes.
    for index in range(len(scores)):
        own = (batch[index : index + 1] for batch in (scores, bboxes, scale_factor, ori_shape))
        results.append(
            rebound(stock, paste_mask=note)(self, *own, masks[index * per_image : (index + 1) * per_image])[:2]
        )
        if len(images) < len(results):
            images.append(_nothing(ori_shape[index]))
    boxes, counts = (paddle.concat(list(parts)) for parts in zip(*results))
    return boxes, counts, mask_output(images, self.binary_thresh, "uint8", self.assign_on_cpu)


def _solov2(
    stock: Callable[..., Any],
    self: Any,
    cate_preds: Any,
    seg_preds: Any,
    kernel_preds: Any,
    featmap_size: Any,
    im_shape: Any,
    scale_factor: Any,
) -> Any:
    survivors, suppress = [], self.mask_nms

    def note(*args: Any, **kwargs: Any) -> Any:
        masks, scores, labels = suppress(*args, **kwargs)
        survivors.append(masks)
        return masks[:1], scores, labels

    with swapped(self, "mask_nms", note):  # stock then enlarges one mask, to an "original" of about one pixel
        _, labels, scores = stock(self, cate_preds, seg_preds, kernel_preds, featmap_size, im_shape, im_shape.min())
    input_size = to_numpy(im_shape).reshape(-1)
    size = checked_size((input_size[:2] / to_numpy(scale_factor).reshape(-1) + np.float32(0.5)).astype(int))
    (masks,) = survivors
    each = (_resized(_unpadded(masks, index, 4, input_size), size) for index in range(len(masks)))
    return mask_output(each, just_above(self.mask_threshold), "uint8"), labels, scores


def _detr(stock: Callable[..., Any], self: Any, head_out: Any, im_shape: Any, scale_factor: Any, pad_shape: Any) -> Any:
    import paddle

    boxes, logits, masks = head_out
    if not self.with_mask or masks is None:
        return stock(self, head_out, im_shape, scale_factor, pad_shape)
    twin = copy.copy(self)
    twin.with_mask = False
    results, counts, _ = stock(twin, head_out, im_shape, scale_factor, pad_shape)
    # Stock does not say which queries it chose. Given boxes centred on their own index, it returns those indices.
    twin.bbox_decode_type, ones = "origin", paddle.ones_like(im_shape)
    numbered = np.zeros(boxes.shape, np.float32)
    numbered[..., 0] = np.arange(boxes.shape[1])
    chosen = to_numpy(stock(twin, (paddle.to_tensor(numbered), logits, None), ones, ones, pad_shape)[0])[:, 2]

    # Release 2.7 has no mask_stride, and always goes by way of the input resolution.
    stride = (
        getattr(self, "mask_stride", 4) if self.bbox_decode_type == "pad" or not hasattr(self, "mask_stride") else 0
    )
    probability = min(max(self.mask_threshold, 1e-12), 1 - 1e-12)
    level, input_sizes, averages = math.log(probability / (1 - probability)), to_numpy(im_shape), []
    sizes = np.floor(input_sizes / to_numpy(scale_factor) + np.float32(0.5))

    def each() -> Iterator[Instances]:
        for image, queries in enumerate(chosen.round().astype(int).reshape(len(sizes), -1).tolist()):
            own, size = masks[image], checked_size(sizes[image])
            for query in queries:
                one = _resized(
                    _unpadded(own, query, stride, input_sizes[image]) if stride else own[query : query + 1], size
                )
                if self.use_avg_mask_score:
                    averages.append(mean_probability(one.masks[0], one.boxes[0], size, level))
                yield one

    output = mask_output(each(), just_above(level), "int32")
    if averages:
        results[:, 1] = results[:, 1] * paddle.to_tensor(averages, results.dtype)
    return results, counts, output


def _ppyoloe(
    stock: Callable[..., Any],
    self: Any,
    head_outs: Any,
    im_shape: Any,
    scale_factor: Any,
    infer_shape: Any = (640, 640),
    rescale: bool = True,
) -> Any:
    import paddle

    if self.exclude_post_process or not rescale:
        return stock(self, head_outs, im_shape, scale_factor, infer_shape, rescale)
    noted, assemble = [], stock.__globals__["process_mask_upsample"]

    def note(prototypes: Any, weights: Any, boxes: Any, shape: Any) -> Any:
        noted.append((prototypes, weights, boxes.clone()))  # stock goes on to rescale the boxes in place
        return paddle.zeros([1, 1, 1])

    # With im_shape equal to the scale, the "original" that stock may allocate is one pixel.
    pick = rebound(stock, process_mask_upsample=note)
    boxes, counts, _, kept_indices = pick(self, head_outs, scale_factor, scale_factor, infer_shape, False)
    # Stock rounds the size that it resizes to but truncates the size that it keeps, which can lose a row.
    size = checked_size([paddle.round(side / scale) for side, scale in zip(infer_shape, scale_factor[0])])
    kept = checked_size([int(side) for side in im_shape[0] / scale_factor[0]])

    def each() -> Iterator[Instances]:
        for prototypes, weights, crops in noted:
            for i in range(len(crops)):
                mask = assemble(prototypes, weights[i : i + 1], crops[i : i + 1], infer_shape)
                yield _resized(mask, size, (min(size[0], kept[0]), min(size[1], kept[1])))

    masks = mask_output(each() if noted else [_nothing(kept)], just_above(self.mask_thr_binary), "float32")
    return boxes, counts, masks, kept_indices


PATCHES = [
    paste_patch(
        POST_PROCESS,
        "SparsePostProcess.__call__",
        "self scores bboxes scale_factor ori_shape masks",
        _sparse,
        "QueryInst's masks",
        uses="paste_mask binary_thresh assign_on_cpu",
    ),
    paste_patch(
        "ppdet.modeling.heads.solov2_head",
        "SOLOv2Head.get_seg_single",
        "self cate_preds seg_preds kernel_preds featmap_size im_shape scale_factor",
        _solov2,
        "SOLOv2's masks",
        uses="mask_nms interpolate mask_threshold",
    ),
    paste_patch(
        POST_PROCESS,
        "DETRPostProcess.__call__",
        "self head_out im_shape scale_factor pad_shape",
        _detr,
        "the masks of Mask RT-DETR and Mask DINO",
        uses="with_mask bbox_decode_type interpolate _mask_postprocess",
        optional=True,
    ),
    paste_patch(
        "ppdet.modeling.heads.ppyoloe_ins_head",
        "PPYOLOEInsHead.post_process",
        "self head_outs im_shape scale_factor infer_shape rescale",
        _ppyoloe,
        "PP-YOLOE's instance masks",
        uses="process_mask_upsample exclude_post_process mask_thr_binary",
    ),
]
