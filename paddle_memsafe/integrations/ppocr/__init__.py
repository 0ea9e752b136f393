"""PaddleOCR."""

from ...runtime import Runtime
from . import inference, loading, oversize, program, targets

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install(
        [*inference.PATCHES, *loading.PATCHES, *oversize.PATCHES, *program.PATCHES, *targets.PATCHES],
        within="ppocr.data",
    )
