"""What the text of a traceback tells: which program failed, and what it was doing."""

from __future__ import annotations

import re
from enum import Enum, auto

from ..terms import Phase

__all__ = ["Program", "is_in_loader", "is_loading", "is_recognising", "is_saving", "phase_in", "program_in"]


class Program(Enum):
    """The code that the user ran. Each has its own flags, so each needs its own fix."""

    OCR_API = auto()
    """`PaddleOCR().ocr()` of release 2."""
    OCR_PIPELINE = auto()
    """`PaddleOCR().predict()` of release 3, or the PaddleX pipeline behind it."""
    OCR_SCRIPT = auto()
    """PaddleOCR's `tools/infer/`."""
    DET_DEPLOY = auto()
    """PaddleDetection's `deploy/`."""
    PADDLEX_INFERENCE = auto()
    DET_TRAINER = auto()
    OCR_TRAINER = auto()
    SEG = auto()
    OPENMMLAB = auto()
    OTHER = auto()

    @property
    def is_deployed(self) -> bool:
        """Whether it runs an exported model, and so has no config, loader or training step."""
        return self in _DEPLOYED


_DEPLOYED = (Program.OCR_API, Program.OCR_PIPELINE, Program.OCR_SCRIPT, Program.DET_DEPLOY, Program.PADDLEX_INFERENCE)
# Deployed programs come first: their errors also quote the trainer's frames, from when the model was exported.
_PROGRAM_SIGNS = {
    Program.OCR_PIPELINE: r"paddlex/inference/(models/text_|pipelines/ocr)|paddleocr/_pipelines|PPStructureV3\(|\('PP-OCRv",
    Program.OCR_API: r"paddleocr\.py|packages/paddleocr/tools/infer/|ppocr DEBUG: (Namespace|dt_boxes)|\.ocr\(",
    Program.OCR_SCRIPT: r"tools/infer/|predict_(det|rec|cls|system)\.py",
    Program.DET_DEPLOY: r"deploy/(python|pipeline|pptracking)/",
    Program.PADDLEX_INFERENCE: r"paddlex/inference/|paddlex/official_models",
    Program.SEG: r"paddleseg/|PaddleSeg[^/\s]{0,80}/(tools/)?(train|val|predict)\.py|\[TRAIN\] epoch: |(?m:^)val_dataset:",
    Program.OPENMMLAB: r"\bmm(engine|cv|det|det3d|ocr|seg|pose|pretrain|rotate|yolo)(/| - )|task/s, elapsed",
    Program.DET_TRAINER: r"ppdet[/.]|infer_mot\.py|eval_mot\.py",
    Program.OCR_TRAINER: r"ppocr/|ppocr INFO|tools/program\.py|infer_(det|rec|cls|table|kie\w{0,40})\.py",
}
_IN = r"(?:[0-9],|\.py)\s*in\s+(?:\w+\.)?"  # a frame's function, as Python and IPython print it
_PHASE_SIGNS = {
    Phase.EVAL: rf"\b(eval\w*|val|test)\.py|{_IN}(_?eval|val_step|test_step|validat|\w*_gpu_test)",
    Phase.PREDICT: rf"\b(infer|predict)\w*\.py|{_IN}(predict|inference_)",
    Phase.TRAIN: rf"{_IN}(train|fit\b|backward)",
}
_LOADING = re.compile(
    rf"{_IN}(create_predictor|load_predictor|load_(pretrain\w*|weights?|model|checkpoint|entire_model)|"
    r"set_state_dict|load_state_dict|create_parameter|_apply\b)|(framework/io|torch/serialization)\.py[^/]*?in _?load"
)
_SAVING = re.compile(
    rf"{_IN}(save_model|save_checkpoint|_pickle_save)|(framework/io|torch/serialization)\.py[^/]*?in _?save"
)
_RECOGNISING = re.compile(r"predict_(rec|cls)\.py|infer_rec\.py|models/text_recognition")


def program_in(*texts: str) -> Program:
    """The program that the first telling one of `texts` names: frames, a command, or the lines of a log."""
    for text in texts:
        text = _with_slashes(text)
        for program, signs in _PROGRAM_SIGNS.items():
            if re.search(signs, text):
                return program
    return Program.OTHER


def phase_in(frames: str) -> Phase | None:
    if program_in(frames).is_deployed:
        return Phase.PREDICT
    return next((phase for phase, signs in _PHASE_SIGNS.items() if re.search(signs, frames)), None)


def is_loading(frames: str) -> bool:
    """Whether a model was being built or loaded."""
    return bool(_LOADING.search(_with_slashes(frames)))


def is_in_loader(frames: str) -> bool:
    return bool(re.search(rf"{_IN}(__getitem__|_worker_loop|_thread_loop)", frames))


def is_saving(frames: str) -> bool:
    return bool(_SAVING.search(_with_slashes(frames)))


def is_recognising(frames: str) -> bool:
    """Whether an OCR model was reading text lines, and not looking for them on a page."""
    return bool(_RECOGNISING.search(_with_slashes(frames)))


def _with_slashes(text: str) -> str:
    return re.sub(r"\\+", "/", text)
