"""Lets the metrics and visualisers take `RleMasks` as they are, instead of encoding dense masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...masks import RleMasks, paste_masks_rle
from ...runtime import Patch, current, is_on, report_unprotected, settings
from ...settings import Paste
from ..shared.comparing import require_agreement
from .checking import DENSE_MASKS

__all__ = ["PATCHES"]

# Label, score and box: a large instance, one with a low score, one to leave out, a dot, and one with no pixel.
_SAMPLE_ROWS = np.array(
    [
        [0, 0.987654, -2, -2, 35, 35],
        [1, 0.000123, 3, 2, 18, 21],
        [-1, 0.5, 1, 1, 9, 9],
        [1, 0.6, 10, 10, 12, 12],
        [0, 0.3, 5, 5, 5, 5],
    ],
    np.float32,
)
_SAMPLE_IDS = np.array([[7], [3]])
_SAMPLE_CATEGORIES = {0: 1, 1: 5}


def _sample_masks(size: tuple[int, int]) -> list[dict[str, Any]]:
    small_masks = np.random.default_rng(0).uniform(0.2, 1, (len(_SAMPLE_ROWS), 7, 7))
    return paste_masks_rle(small_masks, _SAMPLE_ROWS[:, 2:], size)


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

    def compare() -> bool:
        masks, rows = RleMasks(_sample_masks((24, 32)), np.uint8), _SAMPLE_ROWS[[0, 1, 3, 4, 0]]
        sample = {"segm": masks, "cate_label": rows[:, 0].astype(np.int64), "cate_score": rows[:, 1]}
        ours = _solov2_entries(sample, _SAMPLE_IDS[:1], _SAMPLE_CATEGORIES)
        return bool(ours == stock({**sample, "segm": np.asarray(masks)}, _SAMPLE_IDS[:1], _SAMPLE_CATEGORIES))

    require_agreement(stock, compare)
    return _solov2_entries(results, image_id, num_id_to_cat_id_map)


def _solov2_entries(results: Any, image_id: Any, num_id_to_cat_id_map: Any) -> list[dict[str, Any]]:
    # Stock leaves out the last instance. So does this, or metrics could not be compared.
    instances = zip(results["segm"].rles[:-1], results["cate_label"], results["cate_score"])
    return [_entry(image_id[0][0], num_id_to_cat_id_map[int(label)], rle, score) for rle, label, score in instances]


def _get_seg_res(
    stock: Callable[..., Any], masks: Any, bboxes: Any, mask_nums: Any, image_id: Any, label_to_cat_id_map: Any
) -> Any:
    if not _is_compact(masks):
        return stock(masks, bboxes, mask_nums, image_id, label_to_cat_id_map)

    def compare() -> bool:
        sample = RleMasks(_sample_masks((24, 32)) + _sample_masks((30, 20)))
        rest = np.tile(_SAMPLE_ROWS, (2, 1)), np.array([len(_SAMPLE_ROWS)] * 2), _SAMPLE_IDS, _SAMPLE_CATEGORIES
        return bool(_entries(sample, *rest) == stock(np.asarray(sample), *rest))

    require_agreement(stock, compare)
    return _entries(masks, bboxes, mask_nums, image_id, label_to_cat_id_map)


def _entries(
    masks: RleMasks, bboxes: Any, mask_nums: Any, image_id: Any, label_to_cat_id_map: Any
) -> list[dict[str, Any]]:
    images = np.repeat(np.arange(len(mask_nums)), mask_nums)
    return [
        _entry(image_id[image][0], label_to_cat_id_map[int(box[0])], rle, box[1])
        for image, box, rle in zip(images, bboxes, masks.rles)
        if int(box[0]) != -1
    ]


def _with_dense_masks(stock: Callable[..., Any], masks: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(np.asarray(masks) if isinstance(masks, RleMasks) else masks, *args, **kwargs)


def _with_dense_segm(stock: Callable[..., Any], results: Any, *args: Any, **kwargs: Any) -> Any:
    is_compact = isinstance(results["segm"], RleMasks)
    return stock({**results, "segm": np.asarray(results["segm"])} if is_compact else results, *args, **kwargs)


_MODULE = "ppdet.metrics.json_results"
_PROTECTS = "encoding masks for the metric, which decodes them to full size"
_SEG_RES = (_MODULE, "get_seg_res", "masks bboxes mask_nums image_id label_to_cat_id_map")
_SOLOV2_RES = (_MODULE, "get_solov2_segm_res", "results image_id num_id_to_cat_id_map")
# The second of each pair wraps the first. So where it stands down, a fork's encoder gets the array that it expects.
PATCHES = [
    Patch(*_SEG_RES, _with_dense_masks, _PROTECTS),
    Patch(*_SEG_RES, _get_seg_res, _PROTECTS),
    Patch(*_SOLOV2_RES, _with_dense_segm, _PROTECTS),
    Patch(*_SOLOV2_RES, _get_solov2_segm_res, _PROTECTS),
]
