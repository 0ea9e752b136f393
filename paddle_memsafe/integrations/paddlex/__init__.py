"""PaddleX: the trainers that it starts, and its pipelines, which PaddleOCR 3 is built on."""

from ...runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from . import deployment, training

    runtime.patcher.install([*deployment.PATCHES, *training.PATCHES], within="paddlex.inference")
