"""Looks programs up in the registry of trainers."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..trainers import TRAINERS
from ..trainers.programs import Launcher, Program

__all__ = ["KNOWN", "UNKNOWN_PROGRAM", "launcher_of", "program_in", "program_of_source"]

KNOWN = [trainer.programs for trainer in TRAINERS]
"""What each trainer says of its programs."""
UNKNOWN_PROGRAM = Program("another program", signs="", framework="")
# Deployed programs come first: their errors also quote the trainer's frames, from when the model was exported.
_IN_ORDER = sorted(
    (program for known in KNOWN for program in known.members),
    key=lambda program: (not program.is_deployed, program.order),
)


def program_in(*texts: str, is_training: bool = False) -> Program:
    """The program that the first telling one of `texts` names: frames, a command, or the lines of a log."""
    for text in texts:
        text = re.sub(r"\\+", "/", text)
        for program in _IN_ORDER:
            if not (is_training and program.is_deployed) and re.search(program.signs, text):
                return program
    return UNKNOWN_PROGRAM


def program_of_source(source: str) -> Program | None:
    """The training program of the trainer with that name, as a record's header gives it."""
    members = (program for trainer in TRAINERS if trainer.name == source for program in trainer.programs.members)
    return next((program for program in members if not program.is_deployed), None)


def launcher_of(words: Sequence[str]) -> Launcher | None:
    """The launcher whose command this is. None for a trainer's own."""
    launchers = (known.launcher for known in KNOWN if known.launcher)
    return next((one for one in launchers if any(word.startswith(one.word) for word in words)), None)
