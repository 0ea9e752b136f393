"""Paddle's plain tensor class, which has no autograd. Paddle 3 renamed it."""

from __future__ import annotations

from typing import Any

__all__ = ["dense_tensor_class"]


def dense_tensor_class() -> Any:
    from paddle.framework import core

    return getattr(core, "DenseTensor", None) or core.LoDTensor
