"""The `export` setting. An exported Mask R-CNN keeps the dense paste, unless it is told to give its small masks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import yaml

from ...costs import MASK_HEADS
from ...log import log
from ...runtime import Patch, current, report_unprotected, settings, when_on
from ...settings import Export
from ...sizes import format_bytes
from .pasting import POST_PROCESS

__all__ = ["PATCHES"]

_PHOTO_PIXELS = 12_000_000


def _small_masks(self: Any, mask_out: Any, bboxes: Any, bbox_num: Any, origin_shape: Any) -> Any:
    """Replaces `MaskPostProcess.__call__` in the exported graph. The scale moves the model's threshold to 0.5."""
    return mask_out * (0.5 / self.binary_thresh)


def _has_mask_rcnn_head(model: Any) -> bool:
    return type(getattr(model, "mask_post_process", None)).__name__ == "MaskPostProcess"


def _export(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if settings().export is Export.STOCK or not _has_mask_rcnn_head(trainer.model):
        if _has_mask_rcnn_head(trainer.model):
            per_instance = MASK_HEADS["MaskPostProcess"].cpu * _PHOTO_PIXELS
            report_unprotected(
                "This export keeps the dense paste of masks. On a CPU it takes "
                f"{format_bytes(per_instance)} for each instance in a 12 MP photo.",
                "Export with -o memsafe.export=small-masks, and start deploy/python/infer.py with paddle-memsafe run.",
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


def _dump_infer_config(stock: Callable[..., None], config: Any, path: str, image_shape: Any, model: Any) -> None:
    """Without the toolkit, `infer.py` must then show no masks, rather than take the small ones for dense ones."""
    stock(config, path, image_shape, model)
    if settings().export is Export.SMALL_MASKS and _has_mask_rcnn_head(model):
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
