"""The frontend for data with no config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from ...errors import MemSafeError
from ...terms import Severity
from ...trainers.ppdet import frontend as ppdet
from ...trainers.ppdet.costs import MASK_HEADS
from ...trainers.ppocr import frontend as ppocr
from ...trainers.ppocr.costs import SERVER_DETECTOR
from ...trainers.ppocr.frontend.transforms import TRANSFORMS
from ..code_page import code_page
from ..command import TrainerCommand
from ..labels import FileQuirk, LabelFormat, Source, detect_format
from ..labels.paths import Detour
from ..resize import ResizeRule
from ..spec import QuirkEffect, ScanSpec, Split

__all__ = ["spec_for_folder"]

_MASK_LABELS = (LabelFormat.COCO, LabelFormat.LABELME_FOLDER)
_TEXT_LABELS = (LabelFormat.OCR_DETECTION, LabelFormat.MMOCR, LabelFormat.MMOCR_LINES, LabelFormat.ICDAR_FOLDER)
_USUAL_READERS: dict[LabelFormat, Mapping[FileQuirk | Detour, QuirkEffect]] = {
    LabelFormat.COCO: ppdet.QUIRK_EFFECTS,
    LabelFormat.VOC_LIST: ppdet.QUIRK_EFFECTS,
    LabelFormat.OCR_DETECTION: ppocr.QUIRK_EFFECTS,
    LabelFormat.OCR_RECOGNITION: ppocr.QUIRK_EFFECTS,
}


def spec_for_folder(source: Source) -> ScanSpec:
    """The model is unknown, so the data is held against the heaviest stock model that fits its labels."""
    if not os.path.isdir(source.images):
        raise MemSafeError(f"{source.images} is not a folder")
    kind = source.format = detect_format(source)
    if kind in (LabelFormat.COCO, LabelFormat.VOC_LIST):
        source.code_page = code_page(TrainerCommand())
    # Which trainer will read the labels is unknown too, so what the usual one trips over is only a warning.
    effects = {quirk: QuirkEffect(text, Severity.WARNING) for quirk, (text, _) in _USUAL_READERS.get(kind, {}).items()}
    split = Split("data", [source], effects, trains=True)
    split.draws_border_maps = kind in (LabelFormat.COCO, *_TEXT_LABELS)
    models = []
    if kind in (LabelFormat.NONE, *_MASK_LABELS):
        split.mask_head = MASK_HEADS["MaskPostProcess"]
        models.append("Mask R-CNN")
    if kind in (LabelFormat.NONE, *_TEXT_LABELS):
        split.network = replace(SERVER_DETECTOR, known=False)
        split.resize = ResizeRule([("DetResizeForTest", {})], TRANSFORMS, "")
        models.append("PP-OCR's server detector")
    spec = ScanSpec(None, splits=[split], caveat=" With no config the model is unknown, so this is the cautious case.")
    if models:
        spec.model = f"unknown; the cautious case is {' or '.join(models)}"
    else:
        spec.model = "unknown; only the files are checked"
    if source.labels:
        spec.not_examined.append("images that no label names")
    return spec
