"""PaddleOCR."""

from ...runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from . import deployment, loading, oversize, program, targets, uploads

    modules = (deployment, loading, oversize, program, targets, uploads)
    runtime.patcher.install([patch for module in modules for patch in module.PATCHES], within="ppocr.data")
