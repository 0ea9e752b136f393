"""What `diagnose` knows of programs that run PaddleOCR's models inside them."""

from __future__ import annotations

from dataclasses import replace

from ...terms import DeviceKind
from ..cases import Case, choices
from ..programs import Program

__all__ = ["OWN_COPIES", "RECOGNISING", "USUAL_SIDE", "WRAPPERS", "application_cause"]

OWN_COPIES = (
    r"chinese_(?:ocr|text_detection)_db|ch_pp-ocrv|rapidocr\w{0,20}/|paddleocr2pytorch/|pytorchocr/|fastdeploy/vision/"
)
"""Wrappers that run the models with code of their own."""
RECOGNISING = r"predict_(rec|cls)\.py|infer_rec\.py|models/text_recognition"
USUAL_SIDE = 960
_SPLIT = "Split a long PDF into parts, and scale very large pages down."
_MINERU = (
    "MinerU sizes its batches by the card's memory. Set MINERU_VIRTUAL_VRAM_SIZE (VIRTUAL_VRAM_SIZE in release 1) "
    "to fewer gigabytes than are free."
)


def _smaller_input(case: Case) -> str:
    advice = f"Scale the image down before the call, to {USUAL_SIDE} px or so on its longest side."
    if case.trace.mentions(RECOGNISING + "|_rec/"):
        advice = "Set the wrapper's rec_batch_num to 1, and cut very long lines into parts."
    elif case.trace.mentions("hubserving/"):
        advice = f'Set det_limit_side_len = {USUAL_SIDE} and det_limit_type = "max" in the module\'s params.py.'
    return choices(advice, "Or call PaddleOCR() itself, after paddle_memsafe.enable(). Large pages then run in bands.")


def _application(name: str, signs: str, on_a_card: str | None = None, order: int = -3) -> Program:
    """A program that converts documents. Its user cannot pass the keywords of `PaddleOCR()`."""

    def smaller_input(case: Case) -> str:
        return choices(on_a_card if case.shortage.device is DeviceKind.GPU else None, _SPLIT)

    return Program(name, signs, order, is_deployed=True, has_own_engine=True, smaller_input=smaller_input)


_APPLICATIONS = (
    _application("MinerU", r"/mineru/(?:backend|model|cli|utils)/|\bmineru\.(?:backend|model|cli)\.", _MINERU),
    # Its early releases call PaddleOCR itself, whose frames then say more.
    _application("MinerU 1", r"\bmagic_pdf[/.]", _MINERU, order=3),
    _application("RAGFlow", r"\bdeepdoc/(?:vision|parser)/"),
    _application("Docling", r"\bdocling[/.](?:models|pipeline|backend)|Stage \w{1,20} failed for run [0-9]"),
)
_WRAPPER = Program(
    "a wrapper of PaddleOCR's models",
    signs=OWN_COPIES,
    order=-1,
    is_deployed=True,
    has_own_engine=True,
    smaller_input=_smaller_input,
)
WRAPPERS = (
    *_APPLICATIONS,
    _WRAPPER,
    replace(_WRAPPER, name="PaddleOCR's hubserving", signs="hubserving/", has_own_engine=False),
    replace(_WRAPPER, signs=r"(?:Umi-OCR|PaddleOCR-json|RapidOCR)(?![\w.-]{0,40}/)", order=3),
)


def application_cause(case: Case) -> str | None:
    if all(case.program != application.name for application in _APPLICATIONS):
        return None
    return "The likely cause is the number of pages that are held or run at once, or one very large page."
