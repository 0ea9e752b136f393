"""PaddleX, which starts the other trainers, and whose pipelines run exported models."""

from ..facts import Trainer
from .programs import PROGRAMS

__all__ = ["TRAINER"]

TRAINER = Trainer(
    "PaddleX",
    frontend="paddlex.frontend",
    adapters={"paddlex.repo_apis": "paddlex", "paddlex.inference": "paddlex"},
    programs=PROGRAMS,
)
