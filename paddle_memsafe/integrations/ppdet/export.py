"""The `export` setting. An exported Mask R-CNN keeps the dense paste, unless it is told to give its small masks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import yaml

from ...diagnose.reruns import with_setting
from ...log import log
from ...masks import RleMasks, paste_masks_rle, to_numpy
from ...runtime import Patch, current, report_unprotected, settings, when_on
from ...runtime.setup import live_evidence
from ...settings import Export, Paste
from ...sizes import format_bytes
from ...trainers.ppdet.costs import MASK_HEADS
from ..frameworks.paddle.protocols import Layer, Tensor
from ..shared.comparing import agrees_with_stock
from .heads.mask_rcnn import sample_batch
from .pasting import POST_PROCESS, pasting_as
from .protocols import DetectionTrainer
from .small_inputs import IMAGE, in_full_precision, is_same_output, tensor

__all__ = ["PATCHES"]

_PHOTO_PIXELS = 12_000_000


def _small_masks(self: Any, mask_out: Tensor, bboxes: Tensor, bbox_num: Tensor, origin_shape: Tensor) -> Any:
    """Replaces `MaskPostProcess.__call__` in the exported graph. The scale moves the model's threshold to 0.5."""
    return mask_out * (0.5 / self.binary_thresh)


def _has_mask_rcnn_head(model: Layer) -> bool:
    return type(getattr(model, "mask_post_process", None)).__name__ == "MaskPostProcess"


def _gives_small_masks(model: Any) -> bool:
    """Only if pasting them later, as the guard on `infer.py` does, gives the masks of the model's own paste."""
    if settings().export is not Export.SMALL_MASKS or not _has_mask_rcnn_head(model):
        return False

    def compare() -> bool:
        head, masks, rows, _, _ = sample_batch(model.mask_post_process)
        arguments = masks, rows, tensor([len(rows)], "int32"), tensor([IMAGE])
        with in_full_precision(), pasting_as(Paste.OFF):
            ours = paste_masks_rle(_small_masks(head, *arguments), to_numpy(rows)[:, 2:], IMAGE)
            return is_same_output(RleMasks(ours, np.int32), head(*arguments))

    # The answer is kept for the rest of the export, which replaces the method and may set the head's switches.
    return agrees_with_stock((_PROTECTS, type(model.mask_post_process)), compare)


def _export(stock: Callable[..., Any], trainer: DetectionTrainer, *args: Any, **kwargs: Any) -> Any:
    if not _gives_small_masks(trainer.model):
        if _has_mask_rcnn_head(trainer.model) and settings().export is Export.SMALL_MASKS:
            report_unprotected(
                "This model's MaskPostProcess does not paste as stock's does, so the export keeps its dense paste. "
                f"Unprotected: {_PROTECTS}."
            )
        elif _has_mask_rcnn_head(trainer.model):
            per_instance = MASK_HEADS["MaskPostProcess"].cpu * _PHOTO_PIXELS
            report_unprotected(
                "This export keeps the dense paste of masks. On a CPU it takes "
                f"{format_bytes(per_instance)} for each instance in a 12 MP photo.",
                f"Export it again: {with_setting(live_evidence('PaddleDetection'), 'export', 'small-masks')}\n"
                "Then start deploy/python/infer.py with paddle-memsafe run too.",
            )
        return stock(trainer, *args, **kwargs)
    kind = vars(sys.modules[POST_PROCESS])["MaskPostProcess"]
    with ExitStack() as cleanup:
        cleanup.enter_context(current().patcher.model_patches_suspended())
        cleanup.callback(setattr, kind, "__call__", vars(kind)["__call__"])
        kind.__call__ = _small_masks
        result = stock(trainer, *args, **kwargs)
    log.info("the exported model gives small masks. To paste them, start infer.py with paddle-memsafe run")
    return result


def _dump_infer_config(stock: Callable[..., None], config: Any, path: str, image_shape: Any, model: Layer) -> None:
    """Without the toolkit, `infer.py` must then show no masks, rather than take the small ones for dense ones."""
    stock(config, path, image_shape, model)
    if _gives_small_masks(model):
        with open(path, encoding="utf-8") as file:
            values = yaml.safe_load(file)
        with open(path, "w", encoding="utf-8") as file:
            yaml.safe_dump({**values, "mask": False}, file, sort_keys=False)


_PROTECTS = "the export of small masks"
PATCHES = [
    Patch("ppdet.engine.trainer", "Trainer.export", "self ...", _export, _PROTECTS, when_on("enable")),
    Patch(
        "ppdet.engine.export_utils",
        "_dump_infer_config",
        "config path image_shape model",
        _dump_infer_config,
        _PROTECTS,
        when_on("enable"),
    ),
]
