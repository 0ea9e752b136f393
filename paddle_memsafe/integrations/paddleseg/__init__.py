"""PaddleSeg."""

from ...runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from . import areas, evaluation, inference, run, training

    runtime.patcher.install(
        [*areas.PATCHES, *evaluation.PATCHES, *inference.PATCHES, *run.PATCHES, *training.PATCHES], within="paddleseg"
    )
