"""The frontend for data with no config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Protocol, cast

from ...errors import MemSafeError
from ...input_costs import PADDLEOCR_2
from ...terms import Severity
from ...trainers import TRAINERS
from ..labels import FileQuirk, LabelFormat, Source, detect_format
from ..labels.paths import Detour
from ..spec import QuirkEffect, ScanSpec, Split
from .modules import module_of

__all__ = ["FolderFrontend", "spec_for_folder"]


class FolderFrontend(Protocol):
    """What the module of a trainer's `folder_frontend` provides."""

    USUAL_FORMATS: Mapping[LabelFormat, Mapping[FileQuirk | Detour, QuirkEffect]]
    """The formats of which it is the usual reader, and what it trips over in each."""

    def assume_heaviest_model(self, split: Split, source: Source) -> str | None:
        """Set on `split` what its heaviest model for these labels costs, and name that model. None if it has none."""


def spec_for_folder(source: Source) -> ScanSpec:
    """The model is unknown, so the data is held against the heaviest stock model that fits its labels."""
    if not os.path.isdir(source.images):
        raise MemSafeError(f"{source.images} is not a folder")
    kind = source.format = detect_format(source)
    split, models = Split("data", [source], trains=True), []
    if kind is LabelFormat.NONE:
        source.has_pdfs, split.page_costs = True, PADDLEOCR_2
    for name in sorted(trainer.folder_frontend for trainer in TRAINERS if trainer.folder_frontend):
        frontend = cast(FolderFrontend, module_of(name))
        if effects := frontend.USUAL_FORMATS.get(kind):
            # Which trainer will read the labels is unknown too, so what the usual one trips over is only a warning.
            split.quirk_effects = {quirk: QuirkEffect(text, Severity.WARNING) for quirk, (text, _) in effects.items()}
        if model := frontend.assume_heaviest_model(split, source):
            models.append(model)
    spec = ScanSpec(None, splits=[split], caveat=" With no config the model is unknown, so this is the cautious case.")
    if models:
        spec.model = f"unknown, with no -c or --model; the cautious case is {' or '.join(models)}"
    else:
        spec.model = "unknown; only the files are checked"
    if source.labels:
        spec.not_examined.append("images that no label names")
    return spec
