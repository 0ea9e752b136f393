"""OpenMMLab's trainers. Their adapter is loaded with the frameworks, since `watch` needs it too."""

from ..facts import Trainer
from .programs import PROGRAMS

__all__ = ["TRAINER"]

TRAINER = Trainer(
    "MMEngine", sample_names="frameworks.mmlab.sample_names", guarded_modules=("mmocr",), programs=PROGRAMS
)
