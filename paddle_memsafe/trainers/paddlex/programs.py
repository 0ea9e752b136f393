"""What `diagnose` knows of PaddleX."""

from __future__ import annotations

from functools import partial

from ...terms import Protection
from ..cases import Case, choices, deployed_guard, offer
from ..programs import Launcher, Program, Programs

__all__ = ["PROGRAMS"]

_SCALE_DOWN = "Scale the images down before the call, and set batch_size: 1 in the pipeline's config."
_IN_PARTS = "Have a large batch run in parts, and a large page in bands"
_OTHER_ENGINES = r"onnxruntime(?:/capi|\.capi|_runner)|ultra_infer/|runners/hpi/|\[ONNXRuntimeError\]"


def _smaller_input(advice: str, guarded: str, case: Case) -> str:
    return choices(advice, offer(guarded, deployed_guard(case)), case.command.list_largest())


def _model(name: str, folders: str, keyword: str, guarded: str) -> Program:
    """A model of a pipeline that the text detector's keywords do not reach. `keyword` switches it off."""
    advice = f"{_SCALE_DOWN} It was the {name} model that failed. If you do not need it, pass {keyword}=False."
    return Program(
        f"PaddleX's {name} model",
        signs=rf"paddlex/inference/models/(?:{folders})/",
        order=-2,
        is_deployed=True,
        smaller_input=partial(_smaller_input, advice, guarded),
    )


_MODELS = (
    _model("formula", "formula_recognition", "use_formula_recognition", "Have a large batch run in parts"),
    _model("table", "table_structure_recognition", "use_table_recognition", "Have a large batch run in parts"),
    _model("unwarping", "image_unwarping", "use_doc_unwarping", _IN_PARTS),
    Program(
        "PaddleX's layout, detection and classification models",
        signs=r"paddlex/inference/models/(?:layout_analysis|object_detection|image_classification)/",
        order=-2,
        is_deployed=True,
        smaller_input=partial(_smaller_input, _SCALE_DOWN, _IN_PARTS),
    ),
)
_VISION_LANGUAGE = Program(
    "PaddleOCR-VL",
    signs=r"models/doc_vlm/|pipelines/paddleocr_vl|'vlm' worker|PaddleOCRVL\(|\('PaddleOCR-VL",
    order=-1,
    is_deployed=True,
    smaller_input=partial(
        _smaller_input,
        "Give the vision-language model fewer pixels. For PaddleOCR-VL: predict(..., max_pixels=1003520), or less.",
        "Have PaddleOCR-VL compute its vision attention in chunks, and read at most 8 pages at once",
    ),
)
_INFERENCE = Program(
    "PaddleX's inference",
    signs=r"paddlex/inference/|paddlex/official_models|Creating model: \('",
    order=2,
    is_deployed=True,
    smaller_input=partial(_smaller_input, _SCALE_DOWN, _IN_PARTS),
)

PROGRAMS = Programs(
    (*_MODELS, _VISION_LANGUAGE, _INFERENCE),
    launcher=Launcher("Global.mode=", "-o"),
    unguarded={Protection.LARGE_INPUTS: _OTHER_ENGINES},
)
