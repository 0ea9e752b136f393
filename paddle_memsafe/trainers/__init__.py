"""The registry of trainers, which `scan`, `diagnose` and `integrations` read. It imports no trainer, and no NumPy."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import MemSafeError
from . import mmlab, paddleseg, paddlex, ppdet, ppocr, rapidocr
from .facts import Trainer

__all__ = ["TRAINERS", "Trainer", "names_of", "trainer_named"]

TRAINERS = [
    paddlex.TRAINER,
    paddleseg.TRAINER,
    mmlab.TRAINER,
    rapidocr.TRAINER,
    ppocr.TRAINER,
    ppdet.TRAINER,
]
"""In the order in which `scan` asks them. PaddleDetection's configs have no key in common, so it takes the rest."""


def trainer_named(name: str, among: Iterable[Trainer] = TRAINERS) -> Trainer:
    choices = {trainer.name.lower(): trainer for trainer in among}
    if name.lower() not in choices:
        raise MemSafeError(f"unknown trainer {name!r}; choose {names_of(choices.values())}")
    return choices[name.lower()]


def names_of(trainers: Iterable[Trainer]) -> str:
    """Such as "PaddleDetection or PaddleOCR"."""
    *others, last = sorted(trainer.name for trainer in trainers)
    return f"{', '.join(others)} or {last}" if others else last
