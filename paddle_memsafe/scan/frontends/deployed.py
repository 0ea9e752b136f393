"""The frontend for a folder that a deployed model will read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, cast

from ...errors import MemSafeError, did_you_mean
from ...trainers import TRAINERS
from ..spec import ScanSpec
from .modules import module_of

__all__ = ["DeployedFrontend", "Deployment", "describe_deployment"]


@dataclass(frozen=True)
class Deployment:
    """The model that will read a folder. The last two fields are PaddleOCR's arguments, where they are not its defaults."""

    model: str
    """One of a frontend's `DEPLOYED_MODELS`."""
    paddleocr: int = 3
    limit_side_len: int | None = None
    limit_type: str | None = None


class DeployedFrontend(Protocol):
    """What the module of a trainer's `deployed_frontend` provides."""

    DEPLOYED_MODELS: Collection[str]

    def describe_deployment(self, spec: ScanSpec, deployment: Deployment) -> None:
        """Hold the one split of a folder's spec against that model, in place of the cautious case."""


def describe_deployment(spec: ScanSpec, deployment: Deployment) -> None:
    names = [trainer.deployed_frontend for trainer in TRAINERS if trainer.deployed_frontend]
    frontends = [cast(DeployedFrontend, module_of(name)) for name in names]
    by_model = {model: frontend for frontend in frontends for model in frontend.DEPLOYED_MODELS}
    if deployment.model not in by_model:
        raise MemSafeError(f"unknown model {deployment.model!r}; {did_you_mean(deployment.model, by_model)}")
    by_model[deployment.model].describe_deployment(spec, deployment)
