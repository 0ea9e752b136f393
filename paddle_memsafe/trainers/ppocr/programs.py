"""What `diagnose` knows of PaddleOCR."""

from __future__ import annotations

import math
import ntpath
import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ...sizes import MIB, format_bytes
from ...terms import Phase, Protection
from ..cases import LARGE_IMAGE, Case, choices, deployed_guard, offer
from ..programs import BatchKey, LogSigns, Program, Programs, UsualKill
from .costs import SERVER_DETECTOR
from .wrappers import OWN_COPIES, RECOGNISING, USUAL_SIDE, WRAPPERS, application_cause

__all__ = ["PROGRAMS"]

_DETECTING = r"predict_det\.py|text_detection"
_SERVER_DETECTOR = re.compile(r"PFHeadLocal|cbn_layer|PP-OCRv[0-9]_(server_det|det_server|det_teacher)|det_db_head\.py")
_NEITHER_DETECTOR_NOR_RECOGNISER = (
    r"infer_(e2e|table|kie\w*|sr)\.py|configs/(e2e|table|kie|sr)/|/(e2e|table)_\w*head\.py"
)
_STRUCTURE_MODELS = r"ppstructure/(table/predict_structure|layout/predict_layout)\.py"
_LOADER_BATCH, _SAMPLER_BATCH = "Train.loader.batch_size_per_card", "Train.sampler.first_bs"


class _Keywords(NamedTuple):
    """What `PaddleOCR()` takes. A command takes the same as flags."""

    side: str
    limit_type: str
    default_limit_type: str
    line_batch: str
    constructor: str = "PaddleOCR"


_RELEASE_2 = _Keywords("det_limit_side_len", "det_limit_type", "max", "rec_batch_num")
_RELEASE_3 = _Keywords("text_det_limit_side_len", "text_det_limit_type", "min", "text_recognition_batch_size")
_STRUCTURE_V3 = _RELEASE_3._replace(constructor="PPStructureV3")
_SEAL_RECOGNITION = _RELEASE_3._replace(
    side="seal_det_limit_side_len", limit_type="seal_det_limit_type", constructor="SealRecognition"
)
_TEXT_DETECTION = _RELEASE_3._replace(side="limit_side_len", limit_type="limit_type", constructor="TextDetection")
_FEWER_STRUCTURE_MODELS = (
    "Choose the mobile models, and switch off those that you do not need, as with use_formula_recognition=False."
)


def _smaller_deployed_input(names: _Keywords, case: Case) -> str:
    guard = case.command.with_guard(Protection.LARGE_INPUTS) if case.program == _SCRIPT.name else deployed_guard(case)
    if case.trace.mentions(RECOGNISING):
        fewer = offer("Read one line at a time", _with_keywords(case, names, {names.line_batch: "1"}))
        lines = choices(fewer, offer("Have only the long lines read by themselves", guard))
        return lines or "Cut very long lines into parts, or free some memory."
    side = _smaller_side(case, names)
    keywords = {names.side: str(side), names.limit_type: "max"}
    smaller = offer(f"Scale pages down, to {side} px or less", _with_keywords(case, names, keywords))
    if case.settings is not None and case.trace.frames and not case.trace.mentions(_DETECTING):
        smaller = None  # the model that failed is another, which those keywords do not reach
    lines = choices(smaller, offer("Have large pages run in bands", guard))
    return lines or "Scale the image down before the call, or free some memory."


def _smaller_structure_input(case: Case) -> str:
    """With no frames, nothing tells which of its many models failed."""
    is_text_model = case.trace.mentions(f"{_DETECTING}|{RECOGNISING}")
    return choices(_smaller_deployed_input(_STRUCTURE_V3, case), None if is_text_model else _FEWER_STRUCTURE_MODELS)


def _smaller_release_2_input(case: Case) -> str:
    if case.trace.mentions(_STRUCTURE_MODELS):
        return (
            "It was the table or the layout model that failed. Free some memory, or pass table=False or layout=False."
        )
    if _is_rendering(case):
        guard = offer("Have the pages rendered one at a time", deployed_guard(case))
        return choices(guard, "Split the PDF into shorter files.")
    return _smaller_deployed_input(_RELEASE_2, case)


def _is_rendering(case: Case) -> bool:
    return not case.live and case.trace.has(function="check_and_read")


def _smaller_side(case: Case, names: _Keywords) -> int:
    """Less than the longest side that the network is known to have been given."""
    limit = case.command.value_of(f"--{names.side}") or ""
    limit_type = case.command.value_of(f"--{names.limit_type}") or names.default_limit_type
    is_upper_limit = limit.isdigit() and limit_type == "max"
    longest = max(case.shape[-2:]) if case.shape else int(limit) if is_upper_limit else None
    return USUAL_SIDE if longest is None or longest > USUAL_SIDE else max(32, longest // 48 * 32)


def _with_keywords(case: Case, names: _Keywords, keywords: Mapping[str, str]) -> str | None:
    """For `PaddleOCR()`, or as flags for a script or for the `paddleocr` command."""
    is_command = any(ntpath.basename(word).removesuffix(".exe") == "paddleocr" for word in case.words[:2])
    if is_command or case.program == _SCRIPT.name:
        return case.command.with_flags({f"--{key}": value for key, value in keywords.items()})
    values = (f"{key}={value}" if value.isdigit() else f'{key}="{value}"' for key, value in keywords.items())
    return f"{names.constructor}({', '.join(values)})"


def _batch(case: Case) -> BatchKey:
    """A sampler's `first_bs` takes the place of the loader's own batch size."""
    if "first_bs" in case.config:
        size = case.config["first_bs"]
        reason = f" The sampler's first_bs sets it, at {size}; batch_size_per_card has no effect."
        return BatchKey(_SAMPLER_BATCH, reason=reason if size else "")
    if not case.config and not case.live:
        return BatchKey(_LOADER_BATCH, remark=f" (with {_SAMPLER_BATCH}, if the config has a sampler)")
    return BatchKey(_LOADER_BATCH)


def _input_cause(case: Case) -> str | None:
    cause = application_cause(case)
    if _is_rendering(case):
        return "A PDF was being rendered. PaddleOCR 2 holds all of its pages at once."
    if case.trace.mentions(RECOGNISING):
        cause = "The likely cause is a very long text line: each line of a batch is padded to the longest."
    if case.config.get("DetResizeForTest") == "None":
        return f"{cause or LARGE_IMAGE} The config gives DetResizeForTest no limit, so it never scales an image down."
    return cause


def _input_size(case: Case) -> str:
    """What the input's size means to PP-OCR's server detector, or else what the request says of that size."""
    shape, requested = case.shape, case.shortage.requested or 0
    text, pixels = "", math.prod(shape[-2:]) if shape and len(shape) == 4 else 0
    if not shape and requested >= 64 * MIB and _is_server_detector(case):
        pixels = int(requested / SERVER_DETECTOR.largest)
        height = math.sqrt(pixels * 3 / 4)
        text = (
            f" If the request is a 64-channel float32 map at input size, as in PP-OCR's server detectors, the input "
            f"had about {pixels / 1e6:.1f} megapixels, such as {height * 4 / 3:.0f}x{height:.0f}."
        )
    if pixels and case.program == _TRAINER.name and case.command.with_guard(Protection.LARGE_INPUTS):
        floor = SERVER_DETECTOR.peak_in_bands(case.shortage.device, pixels)
        text += f" In bands, PP-OCR's largest detector gives the exact result in {format_bytes(floor)}."
    return text


def _is_server_detector(case: Case) -> bool:
    """Only that one runs out in DB's head, unless the printed config names the plain head."""
    if head := case.config.get("head"):
        return head == "PFHeadLocal"
    named = " ".join([str(case.trace), *case.words])
    return not case.trace.mentions(RECOGNISING) and bool(_SERVER_DETECTOR.search(named))


_STRUCTURE = Program(
    "PP-StructureV3",
    signs=r"pp_structurev3|PP-?StructureV3(?![\w.-]{0,40}/)|pipelines/layout_parsing/",
    is_deployed=True,
    lighter_models=_FEWER_STRUCTURE_MODELS,
    smaller_input=_smaller_structure_input,
)
_SEALS = Program(
    "SealRecognition() of release 3",
    signs=r"pipelines/seal_recognition",
    is_deployed=True,
    smaller_input=partial(_smaller_deployed_input, _SEAL_RECOGNITION),
)
_DETECTOR = Program(
    "TextDetection() of release 3",
    signs=r"paddleocr/_models/(?s:.{0,2000}?)models/text_detection/|\bTextDetection\(",
    is_deployed=True,
    smaller_input=partial(_smaller_deployed_input, _TEXT_DETECTION),
)
_PIPELINE = Program(
    "PaddleOCR().predict() of release 3",
    signs=r"paddlex/inference/(models/text_|pipelines/ocr)|paddleocr/_pipelines|\('PP-OCRv|\bpaddleocr ocr "
    r"|\bocr\.predict(?:_iter)?\(|PaddleOCR\([^()]{0,300}(?:use_doc_|use_textline_|text_det)",
    is_deployed=True,
    lighter_models='Choose the mobile models, as with text_detection_model_name="PP-OCRv5_mobile_det".',
    smaller_input=partial(_smaller_deployed_input, _RELEASE_3),
)
_API = Program(
    "PaddleOCR().ocr() of release 2",
    signs=r"paddleocr\.py|packages/paddleocr/tools/infer/|ppocr DEBUG: (Namespace|dt_boxes)|\.ocr\(",
    is_deployed=True,
    smaller_input=_smaller_release_2_input,
)
_SCRIPT = Program(
    "PaddleOCR's tools/infer/",
    signs=r"tools/infer/|predict_(det|rec|cls|system)\.py",
    is_deployed=True,
    script=r"(tools/infer|deploy)/[\w/]+\.py",
    smaller_input=_smaller_release_2_input,
)
_TRAINER = Program(
    "PaddleOCR",
    signs=r"ppocr/|ppocr INFO|tools/program\.py|infer_(det|rec|cls|table|kie\w{0,40})\.py",
    order=3,
    is_guarded=True,
    batch=_batch,
    eval_batch_keys={Phase.EVAL.value: "Eval.loader.batch_size_per_card"},
    worker_key="Train.loader.num_workers",
    amp=("Global.use_amp", "true"),
)
_PRINTED_KEYS = ("first_bs", "batch_size_per_card", "use_amp", "DetResizeForTest")
_LOG = LogSigns(
    steps=(r"global_step: (?P<step>[0-9]{1,12})",),
    evaluating=("eval model:",),
    evaluated=("cur metric, ",),
    started=("train dataloader has", "train with paddle"),
    # Training's values are printed last.
    config={
        **{key: rf"{key} : ([0-9]{{1,9}}|True|False|None|)" for key in _PRINTED_KEYS},
        "head": "name : (PFHeadLocal|DBHead)",
    },
)

PROGRAMS = Programs(
    (*WRAPPERS, _STRUCTURE, _SEALS, _DETECTOR, _PIPELINE, _API, _SCRIPT, _TRAINER),
    _LOG,
    launcher_options=dict.fromkeys((_LOADER_BATCH, _SAMPLER_BATCH), "Train.batch_size={}"),
    batch_size_keys=("first_bs", "batch_size_per_card"),
    unguarded={Protection.LARGE_INPUTS: f"{_NEITHER_DETECTOR_NOR_RECOGNISER}|{_STRUCTURE_MODELS}|{OWN_COPIES}"},
    polygon_frames=r"make_border_map\.py|copy_paste\.py|draw_border_map",
    usual_kill=UsualKill(
        "DBNet",
        ("DBNet", "dbnet", "MakeBorderMap", "DBHead"),
        "the usual cause is a polygon far outside its image, which inflates the border map",
    ),
    input_cause=_input_cause,
    input_size=_input_size,
)
