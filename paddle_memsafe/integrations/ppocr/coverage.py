"""Tells the user about the uses of PaddleOCR that no guard covers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...runtime import Patch, is_on, report_unprotected, when_on

__all__ = ["PATCHES", "check_model"]

# Detectors are guarded. Recognisers and classifiers get single text lines, which their configs resize to a small size.
_NEEDS_NO_WARNING = (None, "det", "rec", "cls")


def check_model(config: Mapping[str, Any]) -> None:
    """Warn if the config's model is of another kind, such as `e2e`, `table` or `kie`, which take whole pages."""
    model_type = (config.get("Architecture") or {}).get("model_type")
    if is_on("oversize") and model_type not in _NEEDS_NO_WARNING:
        report_unprotected(
            f"This PaddleOCR model (model_type: {model_type}) is not a text detector, "
            "so an input that does not fit in memory is neither tiled nor scaled down.",
            "None is needed if memory suffices. Otherwise lower the image size in the config's Eval transforms.",
        )


def _create_predictor(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    report_unprotected(
        "PaddleOCR() and the scripts in tools/infer/ run exported models, which no guard covers.",
        "None is needed if memory suffices. Otherwise lower det_limit_side_len, with det_limit_type set to max.",
    )
    return stock(*args, **kwargs)


PATCHES = [
    Patch(module, "create_predictor", "...", _create_predictor, "exported models", when_on("enable"), optional=True)
    for module in ("tools.infer.utility", "paddleocr.tools.infer.utility")
]
