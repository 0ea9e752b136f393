"""PaddleDetection."""

from ..facts import Trainer
from .programs import PROGRAMS

__all__ = ["TRAINER"]

TRAINER = Trainer(
    "PaddleDetection",
    package="ppdet",
    adapters={
        "ppdet": "ppdet",
        "picodet_postprocess": "ppdet.deployment",  # which only its script for exported models imports
    },
    dry_runs={"ppdet": "ppdet.dry_run"},
    sample_names="ppdet.sample_names",
    guarded_modules=("ppdet.modeling",),
    frontend="ppdet.frontend",
    folder_frontend="ppdet.frontend.folder",
    paddlex_runner="PaddleDetection_api",
    programs=PROGRAMS,
)
