"""Keeps the guards out of static graphs, so that an exported model is exactly stock's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....runtime import Patch, current

__all__ = ["PATCHES"]


def _with_stock_models(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with current().patcher.model_patches_suspended():
        return stock(*args, **kwargs)


# Every conversion to a static graph, and so every export, passes through one of these two.
PATCHES = [
    Patch("paddle.jit.dy2static.program_translator", target, "self ...", _with_stock_models, "export and to_static")
    for target in ("StaticFunction.__call__", "ProgramCache._build_once")
]
