"""Lets the metrics and visualisers take `RleMasks` as they are, instead of encoding dense masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...masks import RleMasks
from ..patching import Patch

__all__ = ["PATCHES"]


def _entry(image_id: Any, category: Any, rle: dict[str, Any], score: Any) -> dict[str, Any]:
    return {"image_id": int(image_id), "category_id": category, "segmentation": dict(rle), "score": float(score)}


def _get_seg_res(
    stock: Callable[..., Any], masks: Any, bboxes: Any, mask_nums: Any, image_id: Any, label_to_cat_id_map: Any
) -> Any:
    if not isinstance(masks, RleMasks):
        return stock(masks, bboxes, mask_nums, image_id, label_to_cat_id_map)
    images = np.repeat(np.arange(len(mask_nums)), mask_nums)
    return [
        _entry(image_id[image][0], label_to_cat_id_map[int(box[0])], rle, box[1])
        for image, box, rle in zip(images, bboxes, masks.rles)
        if int(box[0]) != -1
    ]


PATCHES = [
    Patch(
        "ppdet.metrics.json_results",
        "get_seg_res",
        "masks bboxes mask_nums image_id label_to_cat_id_map",
        _get_seg_res,
        "encoding masks for the metric, which decodes them to full size",
    ),
]
