"""What PaddleDetection could make of data that has no config."""

from __future__ import annotations

from ....scan.code_page import code_page
from ....scan.command import TrainerCommand
from ....scan.labels import LabelFormat, Source
from ....scan.spec import Split
from ..costs import MASK_HEADS
from .datasets import QUIRK_EFFECTS

__all__ = ["USUAL_FORMATS", "assume_heaviest_model"]

USUAL_FORMATS = dict.fromkeys([LabelFormat.COCO, LabelFormat.VOC_LIST], QUIRK_EFFECTS)


def assume_heaviest_model(split: Split, source: Source) -> str | None:
    if source.format in USUAL_FORMATS:
        source.code_page = code_page(TrainerCommand())
    if source.format not in (LabelFormat.NONE, LabelFormat.COCO, LabelFormat.LABELME_FOLDER):
        return None
    split.mask_head = MASK_HEADS["MaskPostProcess"]
    return "Mask R-CNN"
