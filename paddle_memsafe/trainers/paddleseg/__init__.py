"""PaddleSeg."""

from ..facts import Trainer
from .programs import PROGRAMS

__all__ = ["TRAINER"]

TRAINER = Trainer(
    "PaddleSeg",
    package="paddleseg",
    adapters={"paddleseg": "paddleseg"},
    dry_runs={"paddleseg": "paddleseg.dry_run"},
    sample_names="paddleseg.sample_names",
    guarded_modules=("paddleseg.core",),
    frontend="paddleseg.frontend",
    paddlex_runner="PaddleSeg_api",
    takes_callback=True,
    programs=PROGRAMS,
)
