"""Predict, prevent and explain out-of-memory failures in PaddleDetection and PaddleOCR.

Public names load on first use, so importing this package needs neither Paddle nor NumPy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import BudgetError, MemSafeError

if TYPE_CHECKING:
    from .callback import MemSafeCallback as MemSafeCallback
    from .findings import Finding as Finding
    from .guards.border_map import border_map as border_map
    from .integrations import disable as disable
    from .integrations import enable as enable
    from .integrations import watch as watch
    from .integrations.frameworks.paddle.protect import protect as protect
    from .masks import RleMasks as RleMasks
    from .masks import paste_masks_rle as paste_masks_rle
    from .runtime.metrics import metrics as metrics
    from .runtime.service import last_call as last_call
    from .scan import scan_dataset as scan_dataset

__version__ = "0.2.0"

_HOMES = {
    "Finding": ".findings",
    "MemSafeCallback": ".callback",
    "RleMasks": ".masks",
    "border_map": ".guards.border_map",
    "disable": ".integrations",
    "enable": ".integrations",
    "last_call": ".runtime.service",
    "metrics": ".runtime.metrics",
    "paste_masks_rle": ".masks",
    "protect": ".integrations.frameworks.paddle.protect",
    "scan_dataset": ".scan",
    "watch": ".integrations",
}
__all__ = ["BudgetError", "MemSafeError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
