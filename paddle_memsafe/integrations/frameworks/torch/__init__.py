"""PyTorch, in a script that has imported it. Nothing here imports it first."""

from __future__ import annotations

import sys
from typing import Any

from ....runtime import Runtime
from ....runtime.core import Framework
from . import loaders

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install(loaders.PATCHES)
    runtime.frameworks["torch"] = Framework(_layers_in, lambda: sys.modules["torch"].no_grad())


def _layers_in(value: Any) -> list[Any]:
    module_class = getattr(getattr(sys.modules.get("torch"), "nn", None), "Module", ())
    return list(value.modules()) if issubclass(type(value), module_class) else []
