"""What `diagnose` knows of PaddleOCR."""

from __future__ import annotations

import math
import ntpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...sizes import MIB, format_bytes
from ...terms import Phase, Protection
from ..cases import LARGE_IMAGE, Case, choices, deployed_guard, offer
from ..programs import BatchKey, LogSigns, Program, Programs, UsualKill
from .costs import SERVER_DETECTOR

__all__ = ["PROGRAMS"]

_RECOGNISING = r"predict_(rec|cls)\.py|infer_rec\.py|models/text_recognition"
_DETECTING = r"predict_det\.py|text_detection"
_SERVER_DETECTOR = re.compile(r"PFHeadLocal|cbn_layer|PP-OCRv[0-9]_(server_det|det_server|det_teacher)|det_db_head\.py")
_NEITHER_DETECTOR_NOR_RECOGNISER = (
    r"infer_(e2e|table|kie\w*|sr)\.py|configs/(e2e|table|kie|sr)/|/(e2e|table)_\w*head\.py"
)
_OWN_COPIES = r"chinese_(?:ocr|text_detection)_db|ch_pp-ocrv|rapidocr\w{0,20}/|paddleocr2pytorch/|pytorchocr/"
"""Wrappers that run the models with code of their own."""
_USUAL_SIDE = 960
_LOADER_BATCH, _SAMPLER_BATCH = "Train.loader.batch_size_per_card", "Train.sampler.first_bs"


class _Keywords(NamedTuple):
    """What `PaddleOCR()` takes. A command takes the same as flags."""

    side: str
    limit_type: str
    default_limit_type: str
    line_batch: str


_RELEASE_2 = _Keywords("det_limit_side_len", "det_limit_type", "max", "rec_batch_num")
_RELEASE_3 = _Keywords("text_det_limit_side_len", "text_det_limit_type", "min", "text_recognition_batch_size")


def _smaller_deployed_input(case: Case) -> str:
    names = _RELEASE_3 if case.program == _PIPELINE.name else _RELEASE_2
    guard = case.command.with_guard(Protection.LARGE_INPUTS) if case.program == _SCRIPT.name else deployed_guard(case)
    if case.trace.mentions(_RECOGNISING):
        fewer = offer("Read one line at a time", _with_keywords(case, {names.line_batch: "1"}))
        lines = choices(fewer, offer("Have only the long lines read by themselves", guard))
        return lines or "Cut very long lines into parts, or free some memory."
    side = _smaller_side(case, names)
    keywords = {names.side: str(side), names.limit_type: "max"}
    smaller = offer(f"Scale pages down, to {side} px or less", _with_keywords(case, keywords))
    if case.settings is not None and case.trace.frames and not case.trace.mentions(_DETECTING):
        smaller = None  # the model that failed is another, which those keywords do not reach
    lines = choices(smaller, offer("Have large pages run in bands", guard))
    return lines or "Scale the image down before the call, or free some memory."


def _smaller_wrapped_input(case: Case) -> str:
    advice = f"Scale the image down before the call, to {_USUAL_SIDE} px or so on its longest side."
    if case.trace.mentions(_RECOGNISING + "|_rec/"):
        advice = "Set the wrapper's rec_batch_num to 1, and cut very long lines into parts."
    elif case.trace.mentions("hubserving/"):
        advice = f'Set det_limit_side_len = {_USUAL_SIDE} and det_limit_type = "max" in the module\'s params.py.'
    return choices(advice, "Or call PaddleOCR() itself, after paddle_memsafe.enable(). Large pages then run in bands.")


def _smaller_side(case: Case, names: _Keywords) -> int:
    """Less than the longest side that the network is known to have been given."""
    limit = case.command.value_of(f"--{names.side}") or ""
    limit_type = case.command.value_of(f"--{names.limit_type}") or names.default_limit_type
    is_upper_limit = limit.isdigit() and limit_type == "max"
    longest = max(case.shape[-2:]) if case.shape else int(limit) if is_upper_limit else None
    return _USUAL_SIDE if longest is None or longest > _USUAL_SIDE else max(32, longest // 48 * 32)


def _with_keywords(case: Case, keywords: Mapping[str, str]) -> str | None:
    """For `PaddleOCR()`, or as flags for a script or for the `paddleocr` command."""
    is_command = any(ntpath.basename(word).removesuffix(".exe") == "paddleocr" for word in case.words[:2])
    if is_command or case.program == _SCRIPT.name:
        return case.command.with_flags({f"--{key}": value for key, value in keywords.items()})
    values = (f"{key}={value}" if value.isdigit() else f'{key}="{value}"' for key, value in keywords.items())
    return f"PaddleOCR({', '.join(values)})"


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
    cause = None
    if case.trace.mentions(_RECOGNISING):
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
    return not case.trace.mentions(_RECOGNISING) and bool(_SERVER_DETECTOR.search(named))


_WRAPPER = Program(
    "a wrapper of PaddleOCR's models",
    signs=f"{_OWN_COPIES}|hubserving/",
    order=-1,
    is_deployed=True,
    smaller_input=_smaller_wrapped_input,
)
_PIPELINE = Program(
    "PaddleOCR().predict() of release 3",
    signs=r"paddlex/inference/(models/text_|pipelines/ocr)|paddleocr/_pipelines|PPStructureV3\(|\('PP-OCRv",
    is_deployed=True,
    smaller_input=_smaller_deployed_input,
)
_API = Program(
    "PaddleOCR().ocr() of release 2",
    signs=r"paddleocr\.py|packages/paddleocr/tools/infer/|ppocr DEBUG: (Namespace|dt_boxes)|\.ocr\(",
    is_deployed=True,
    smaller_input=_smaller_deployed_input,
)
_SCRIPT = Program(
    "PaddleOCR's tools/infer/",
    signs=r"tools/infer/|predict_(det|rec|cls|system)\.py",
    is_deployed=True,
    script=r"(tools/infer|deploy)/[\w/]+\.py",
    smaller_input=_smaller_deployed_input,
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
    (_WRAPPER, _PIPELINE, _API, _SCRIPT, _TRAINER),
    _LOG,
    launcher_options=dict.fromkeys((_LOADER_BATCH, _SAMPLER_BATCH), "Train.batch_size={}"),
    batch_size_keys=("first_bs", "batch_size_per_card"),
    unguarded={Protection.LARGE_INPUTS: f"{_NEITHER_DETECTOR_NOR_RECOGNISER}|{_OWN_COPIES}"},
    polygon_frames=r"make_border_map\.py|copy_paste\.py|draw_border_map",
    usual_kill=UsualKill(
        "DBNet",
        ("DBNet", "dbnet", "MakeBorderMap", "DBHead"),
        "the usual cause is a polygon far outside its image, which inflates the border map",
    ),
    input_cause=_input_cause,
    input_size=_input_size,
)
