"""Tells the user about the back ends of PaddleX that no guard covers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...runtime import report_unprotected

__all__ = ["check_model", "is_covered", "options_of"]

_PADDLE_RUNNERS = {"PaddleStaticRunner", "PaddleInfer"}  # the second is its name up to 3.3
_VISION_LANGUAGE_MODELS = {"PaddleOCRVLForConditionalGeneration"}
_BACK_ENDS = {
    "PaddleDynamicRunner": "Paddle's dynamic engine",
    "ONNXRuntimeRunner": "ONNX Runtime",
    "HPIRunner": "its high-performance plug-in",
    "HPInfer": "its high-performance plug-in",
}


def options_of(runner: Any) -> Mapping[str, Any]:
    return getattr(runner, "_config", None) or vars(getattr(runner, "_option", runner)).get("_cfg", {})


def is_covered(runner: Any) -> bool:
    """If it is not, the user is told, once for each back end."""
    if _PADDLE_RUNNERS.isdisjoint(_class_names(runner)):
        _report(_BACK_ENDS.get(type(runner).__name__, type(runner).__name__))
    elif str(options_of(runner).get("run_mode")).startswith("trt"):
        _report("TensorRT")
    else:
        return True
    return False


def check_model(model: object) -> None:
    """For one of PaddleX's predictors, as it is called. One that asks a server holds no model."""
    if getattr(model, "_genai_client", None) is not None:
        return
    runner = getattr(model, "runner", None) or getattr(model, "infer", None)
    if "TransformersPredictor" in _class_names(model):
        _report("Transformers")
    elif runner is None:
        _report(type(model).__name__)
    elif _VISION_LANGUAGE_MODELS.isdisjoint(_class_names(runner)):
        is_covered(runner)
    else:
        report_unprotected(
            "No guard covers the language model of PaddleOCR-VL. Only its pages and its vision attention are guarded.",
            "If memory runs out, lower max_pixels or max_new_tokens, or run the model on a server with vl_rec_backend.",
        )


def _class_names(value: object) -> list[str]:
    return [base.__name__ for base in type(value).__mro__]


def _report(back_end: str) -> None:
    report_unprotected(
        f"PaddleX runs a model with {back_end}, which no guard covers.",
        "Use the engine paddle_static without TensorRT, if the model has it. "
        "Otherwise, if memory runs out, lower batch_size and scale the images down before the call.",
    )
