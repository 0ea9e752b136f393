"""PaddleX, which starts the other trainers, and whose pipelines run exported models."""

from ..facts import Trainer

__all__ = ["TRAINER"]

TRAINER = Trainer("PaddleX", adapters={"paddlex.repo_apis": "paddlex", "paddlex.inference": "paddlex"})
