"""Lets the metrics and visualisers take `RleMasks` as they are, instead of encoding dense masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...masks import RleMasks
from ...runtime import Patch, current, is_on, report_unprotected, settings
from ...settings import Paste
from .checking import DENSE_MASKS

__all__ = ["PATCHES"]


def _entry(image_id: Any, category: Any, rle: dict[str, Any], score: Any) -> dict[str, Any]:
    return {"image_id": int(image_id), "category_id": category, "segmentation": dict(rle), "score": float(score)}


def _is_compact(masks: Any) -> bool:
    if isinstance(masks, RleMasks):
        return True
    if is_on("paste") and settings().paste is not Paste.CHUNK and current().notices.is_new(DENSE_MASKS):
        report_unprotected(
            "This model's mask head is not one that this version knows, and returns dense masks. "
            "Unprotected: its memory grows with instances x original pixels."
        )
    return False


def _get_solov2_segm_res(stock: Callable[..., Any], results: Any, image_id: Any, num_id_to_cat_id_map: Any) -> Any:
    if not _is_compact(results["segm"]):
        return stock(results, image_id, num_id_to_cat_id_map)
    # Stock leaves out the last instance. So does this, or metrics could not be compared.
    instances = zip(results["segm"].rles[:-1], results["cate_label"], results["cate_score"])
    return [_entry(image_id[0][0], num_id_to_cat_id_map[int(label)], rle, score) for rle, label, score in instances]


def _get_seg_res(
    stock: Callable[..., Any], masks: Any, bboxes: Any, mask_nums: Any, image_id: Any, label_to_cat_id_map: Any
) -> Any:
    if not _is_compact(masks):
        return stock(masks, bboxes, mask_nums, image_id, label_to_cat_id_map)
    images = np.repeat(np.arange(len(mask_nums)), mask_nums)
    return [
        _entry(image_id[image][0], label_to_cat_id_map[int(box[0])], rle, box[1])
        for image, box, rle in zip(images, bboxes, masks.rles)
        if int(box[0]) != -1
    ]


_MODULE = "ppdet.metrics.json_results"
_PROTECTS = "encoding masks for the metric, which decodes them to full size"
PATCHES = [
    Patch(_MODULE, "get_seg_res", "masks bboxes mask_nums image_id label_to_cat_id_map", _get_seg_res, _PROTECTS),
    Patch(_MODULE, "get_solov2_segm_res", "results image_id num_id_to_cat_id_map", _get_solov2_segm_res, _PROTECTS),
]
