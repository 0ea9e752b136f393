"""What `diagnose` knows of PaddleX."""

from __future__ import annotations

from ..cases import Case, choices
from ..programs import Launcher, Program, Programs

__all__ = ["PROGRAMS"]


def _smaller_input(case: Case) -> str:
    advice = "Scale the images down before the call, and set batch_size: 1 in the pipeline's config."
    return choices(advice, case.command.list_largest())


_INFERENCE = Program(
    "PaddleX's inference",
    signs=r"paddlex/inference/|paddlex/official_models",
    order=2,
    is_deployed=True,
    smaller_input=_smaller_input,
)

PROGRAMS = Programs((_INFERENCE,), launcher=Launcher("Global.mode=", "-o"))
