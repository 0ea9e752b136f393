"""PaddleX: the trainers that it starts, and its pipelines, which PaddleOCR 3 is built on."""

from ...runtime import Runtime
from . import inference, training

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install([*inference.PATCHES, *training.PATCHES], within="paddlex.inference")
