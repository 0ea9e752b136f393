"""PaddleDetection."""

from ...runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from ..frameworks.paddle import recompute
    from . import assigners, export, heads, oversize, results, targets, trainer

    runtime.patcher.install(
        [
            *assigners.PATCHES,
            *export.PATCHES,
            *heads.patches(),
            *oversize.PATCHES,
            *recompute.PATCHES,  # now, because a `Trainer` starts its loader as it is built
            *results.PATCHES,
            *targets.PATCHES,
            *trainer.PATCHES,
        ],
        within="ppdet",
    )
