"""OpenMMLab: MMEngine's `Runner`, and MMOCR's border map."""

from ....runtime import Runtime

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    from . import border_map, runner

    runtime.patcher.install([*border_map.PATCHES, *runner.PATCHES])
