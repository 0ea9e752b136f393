"""Paddle itself: its data loader, its high-level `Model`, and its conversion to static graphs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ....runtime import Patch, Runtime, current
from ....runtime.core import Framework
from ....runtime.no_grad import apply_no_grad, unresolved_names
from . import hapi, launch, loaders, offload, static
from .protocols import Layer

__all__ = ["install"]


def install(runtime: Runtime) -> None:
    runtime.patcher.install([*hapi.PATCHES, *launch.PATCHES, *loaders.PATCHES, *static.PATCHES])
    runtime.frameworks["paddle"] = Framework(_layers_in, lambda: sys.modules["paddle"].no_grad(), offload.on_step)
    offload.install(runtime)
    if runtime.is_protecting and unresolved_names():
        runtime.patcher.install([_FIRST_FORWARD])


def _layers_in(value: Any) -> list[Any]:
    layer_class = getattr(getattr(sys.modules.get("paddle"), "nn", None), "Layer", ())
    return list(value.sublayers(include_self=True)) if issubclass(type(value), layer_class) else []


def _first_forward(stock: Callable[..., Any], layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Applies `no_grad` in a script that no loop watches. Its model exists by the time that it first calls a layer."""
    current().patcher.remove(_FIRST_FORWARD)
    if unresolved_names():
        apply_no_grad({"model": layer}, strict=False)
    return stock(layer, *args, **kwargs)


_FIRST_FORWARD = Patch("paddle.nn.layer.layers", "Layer.__call__", "self ...", _first_forward, "no_grad", in_model=True)
