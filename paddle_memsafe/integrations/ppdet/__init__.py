"""PaddleDetection."""

from ...runtime import Runtime
from . import heads, results, targets, trainer

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install([*heads.patches(), *results.PATCHES, *targets.PATCHES, *trainer.PATCHES])
