"""What `diagnose` knows of PaddleX."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...terms import Protection
from ..cases import Case, choices, deployed_guard, offer
from ..programs import Launcher, Program, Programs

__all__ = ["PROGRAMS"]

_SCALE_DOWN = "Scale the images down before the call, and set batch_size: 1 in the pipeline's config."
_ONE_CROP = "Set its batch_size to 1 in the pipeline's config."
_IN_PARTS = "Have a large batch run in parts, and a large page in bands"
_OTHER_ENGINES = r"onnxruntime(?:/capi|\.capi|_runner)|ultra_infer/|runners/hpi/|\[ONNXRuntimeError\]|/torch/nn/"


def _smaller_input(advice: str, guarded: str, case: Case) -> str:
    return choices(advice, offer(guarded, deployed_guard(case)), case.command.list_largest())


def _input_cause(case: Case) -> str | None:
    if not case.trace.has(file="models/(formula|table_structure)_recognition/"):
        return None
    return "That model scales each crop to a fixed size, so the likely cause is a batch of many crops."


def _model(name: str, folders: str, keyword: str, guarded: str, smaller: str = _ONE_CROP) -> Program:
    """A model of a pipeline that the text detector's keywords do not reach. `keyword` switches it off."""
    advice = f"It was the {name} model that failed. {smaller} If you do not need it, pass {keyword}=False."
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
    _model("unwarping", "image_unwarping", "use_doc_unwarping", _IN_PARTS, _SCALE_DOWN),
    Program(
        "PaddleX's chart model",
        signs=r"doc_vlm/modeling/GOT_ocr|_models/chart_parsing",
        order=-2,
        is_deployed=True,
        has_own_engine=True,
        smaller_input=lambda case: "It was the chart model that failed. Pass use_chart_recognition=False.",
    ),
    Program(
        "PaddleX's layout, detection and classification models",
        signs=r"paddlex/inference/models/(?:layout_analysis|object_detection|image_classification)/|'cv' worker",
        order=-2,
        is_deployed=True,
        smaller_input=partial(_smaller_input, _SCALE_DOWN, _IN_PARTS),
    ),
)
_VISION_LANGUAGE = Program(
    "PaddleOCR-VL",
    signs=r"models/doc_vlm/|modeling_paddleocr_vl|pipelines/paddleocr_vl|'vlm' worker|PaddleOCRVL\(|\('PaddleOCR-VL|paddleocr doc_parser",
    order=-1,
    is_deployed=True,
    lighter_models='Run the language model in a server, with vl_rec_backend="vllm-server", or use PaddleOCR() instead.',
    smaller_input=partial(
        _smaller_input,
        "Give the vision-language model fewer pixels. For PaddleOCR-VL: predict(..., max_pixels=501760), or less.",
        "Have PaddleOCR-VL compute its vision attention in chunks, and read at most 8 pages at once",
    ),
)
# A person's words count for less than the frames or the lines of another pipeline, and a folder's name for nothing.
_NAMED_VISION_LANGUAGE = replace(_VISION_LANGUAGE, signs=r"(?i:PaddleOCR-?VL)(?![\w.-]{0,40}/)", order=1)
_INFERENCE = Program(
    "PaddleX's inference",
    signs=r"paddlex/inference/|paddlex/official_models|Creating model: \('|\bpaddlex --(?:serve|pipeline)",
    order=2,
    is_deployed=True,
    smaller_input=partial(_smaller_input, _SCALE_DOWN, _IN_PARTS),
)

PROGRAMS = Programs(
    (*_MODELS, _VISION_LANGUAGE, _NAMED_VISION_LANGUAGE, _INFERENCE),
    launcher=Launcher("Global.mode=", "-o"),
    input_cause=_input_cause,
    unguarded={Protection.LARGE_INPUTS: _OTHER_ENGINES},
)
