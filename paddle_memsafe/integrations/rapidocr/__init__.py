"""RapidOCR. Its first call tells the user that no guard covers it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime import Patch, Runtime, report_unprotected, when_on
from ...trainers.rapidocr import PACKAGES

__all__ = ["install"]


def _call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    report_unprotected(
        "RapidOCR runs its models with code of its own, which no guard covers.",
        "If memory runs out, lower its max_side_len, or run the same models with PaddleOCR.",
    )
    return stock(*args, **kwargs)


_PATCHES = [
    Patch(f"{package}.main", "RapidOCR.__call__", "self ...", _call, "all of RapidOCR", when_on("enable"))
    for package in PACKAGES
]


def install(runtime: Runtime) -> None:
    runtime.patcher.install(_PATCHES)
