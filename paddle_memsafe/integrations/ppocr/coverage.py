"""Tells the user about the uses of PaddleOCR that no guard covers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...runtime import is_on, report_unprotected

__all__ = ["check_model"]

# Detectors and recognisers are guarded. Classifiers get single text lines, which their configs resize to a small size.
_NEEDS_NO_WARNING = (None, "det", "rec", "cls")


def check_model(config: Mapping[str, Any]) -> None:
    """Warn if the config's model is of another kind, such as `e2e`, `table` or `kie`, which take whole pages."""
    model_type = (config.get("Architecture") or {}).get("model_type")
    if is_on("oversize") and model_type not in _NEEDS_NO_WARNING:
        report_unprotected(
            f"This PaddleOCR model (model_type: {model_type}) is not a text detector, "
            "so an input that does not fit in memory is neither tiled nor scaled down.",
            "If memory runs out, lower the image size in the config's Eval transforms.",
        )
