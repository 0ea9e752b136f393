"""PaddleOCR."""

from ..facts import Trainer
from .programs import PROGRAMS

__all__ = ["TRAINER"]

_PROGRAMS = ("tools.program", "paddleocr.tools.program")

TRAINER = Trainer(
    "PaddleOCR",
    package="ppocr",
    adapters=dict.fromkeys(("ppocr", "tools.program", "tools.infer.utility", "paddleocr"), "ppocr"),
    dry_runs=dict.fromkeys(_PROGRAMS, "ppocr.dry_run"),
    sample_names="ppocr.sample_names",
    guarded_modules=_PROGRAMS,
    frontend="ppocr.frontend",
    folder_frontend="ppocr.frontend.folder",
    deployed_frontend="ppocr.frontend.deployed",
    paddlex_runner="PaddleOCR_api",
    takes_callback=True,
    programs=PROGRAMS,
)
