"""PaddleOCR."""

from ...runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from . import deployment, loading, oversize, program, targets

    runtime.patcher.install(
        [*deployment.PATCHES, *loading.PATCHES, *oversize.PATCHES, *program.PATCHES, *targets.PATCHES],
        within="ppocr.data",
    )
