"""PaddleDetection's `deploy/python/infer.py`, which runs exported models and does not import `ppdet`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...masks import paste_masks_rle
from ...masks.stack import LazyMasks
from ...runtime import Patch, Runtime, current, report_unprotected, when_on
from ...runtime.service import service

__all__ = ["install"]

_PROTECTS = "the masks of an exported Mask R-CNN"


def install(runtime: Runtime) -> None:
    runtime.patcher.install([Patch("utils", "Timer.__init__", "self ...", _init_timer, _PROTECTS, optional=True)])


def _init_timer(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """The script defines `Detector` in `__main__`, where no import can show it. Each detector makes a `Timer`."""
    current().patcher.install(_PATCHES)
    stock(*args, **kwargs)


def _preprocess(stock: Callable[..., Any], self: Any, image_list: Any) -> Any:
    service().note_file(image_list[0] if isinstance(image_list[0], str) else None)
    return stock(self, image_list)


def _predict(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.pred_config.mask:
        report_unprotected(
            "This exported model pastes dense masks, so its memory grows with instances x original pixels.",
            "For Mask R-CNN, export it again: paddle-memsafe run --set export=small-masks tools/export_model.py -c CONFIG",
        )
    with service().call():
        service().begin_step(None)
        return stock(self, *args, **kwargs)


def _postprocess(stock: Callable[..., Any], self: Any, inputs: Any, result: Any) -> Any:
    """A model exported with small masks has them as a third output, `[N, 28, 28]`, which its config does not declare."""
    names = self.predictor.get_output_names()
    if (
        self.pred_config.arch == "RCNN"
        and not self.pred_config.mask
        and len(names) == 3
        and result["boxes"] is not None
    ):
        small_masks = self.predictor.get_output_handle(names[2]).copy_to_cpu()
        if small_masks.ndim == 3 and small_masks.dtype == np.float32:
            result = {**result, "masks": _pasted(small_masks, inputs, result)}
    return stock(self, inputs, result)


def _pasted(small_masks: np.ndarray, inputs: Any, result: Any) -> LazyMasks:
    sizes = np.floor(inputs["im_shape"] / inputs["scale_factor"] + np.float32(0.5)).astype(int)
    rles, first_box, first_mask = [], 0, 0
    for size, count in zip(sizes.tolist(), result["boxes_num"]):
        rows = result["boxes"][first_box : first_box + count]
        # An image with no detection has one placeholder box with a score of 0, but no mask to go with it.
        is_empty = count == 1 and rows[0, 1] == 0
        masks = np.zeros((1, 1, 1), np.float32) if is_empty else small_masks[first_mask : first_mask + count]
        rles += paste_masks_rle(masks, rows[:, 2:], size)
        first_box, first_mask = first_box + count, first_mask + (0 if is_empty else count)
    return LazyMasks(rles)


_patch = functools.partial(Patch, protects=_PROTECTS, when=when_on("enable"))
_PATCHES = [
    patch
    for module in ("__main__", "infer")
    for patch in (
        _patch(module, "Detector.preprocess", "self image_list", _preprocess, optional=True),
        _patch(module, "Detector.predict", "self ...", _predict, optional=True),
        _patch(module, "Detector.postprocess", "self inputs result", _postprocess, one_of="deployed postprocess"),
    )
]
