"""PaddleOCR."""

from ...runtime import Runtime
from . import coverage, loading, oversize, program, targets

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install(
        [*coverage.PATCHES, *loading.PATCHES, *oversize.PATCHES, *program.PATCHES, *targets.PATCHES]
    )
