"""PaddleX: the trainers that it starts, and its pipelines, which PaddleOCR 3 is built on."""

from ...runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from . import deployment, runners, server, training, uploads, vision_language

    modules = (deployment, runners, vision_language, training, uploads, server)  # `uploads` must wrap `deployment`
    runtime.patcher.install([patch for module in modules for patch in module.PATCHES], within="paddlex.inference")
