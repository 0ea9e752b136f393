"""What PaddleOCR could make of data that has no config."""

from __future__ import annotations

from dataclasses import replace

from ....scan.labels import LabelFormat, Source
from ....scan.resize import ResizeRule
from ....scan.spec import Split
from ..costs import SERVER_DETECTOR
from .datasets import QUIRK_EFFECTS
from .transforms import TRANSFORMS

__all__ = ["USUAL_FORMATS", "assume_heaviest_model"]

USUAL_FORMATS = dict.fromkeys(
    [LabelFormat.OCR_DETECTION, LabelFormat.OCR_RECOGNITION, LabelFormat.PUBTAB], QUIRK_EFFECTS
)
_TEXT_LABELS = (LabelFormat.OCR_DETECTION, LabelFormat.MMOCR, LabelFormat.MMOCR_LINES, LabelFormat.ICDAR_FOLDER)


def assume_heaviest_model(split: Split, source: Source) -> str | None:
    split.draws_border_maps = source.format in (LabelFormat.COCO, *_TEXT_LABELS)
    if source.format not in (LabelFormat.NONE, *_TEXT_LABELS):
        return None
    split.network = replace(SERVER_DETECTOR, known=False)
    split.resize = ResizeRule([("DetResizeForTest", {})], TRANSFORMS, "")
    return "PP-OCR's server detector"
