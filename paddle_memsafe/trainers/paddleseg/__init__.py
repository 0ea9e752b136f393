"""PaddleSeg."""

from ..facts import Trainer

__all__ = ["TRAINER"]

TRAINER = Trainer(
    "PaddleSeg",
    package="paddleseg",
    adapters={"paddleseg": "paddleseg"},
    sample_names="paddleseg.sample_names",
    guarded_modules=("paddleseg.core",),
    paddlex_runner="PaddleSeg_api",
    takes_callback=True,
)
