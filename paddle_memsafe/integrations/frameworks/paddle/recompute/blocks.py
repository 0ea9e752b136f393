"""Which layers of a model are worth recomputing. Whether one can safely run twice is found as it runs."""

from __future__ import annotations

import inspect
import numbers
from typing import Any

from .....guards.arguments import leaves
from ..protocols import Layer

__all__ = ["blocks_of", "takes_plain_values"]

# What stays in memory is each block's input, and all of one block. Small blocks raise the first, large ones the second.
_MOST_WEIGHTS = 8
# These are known to keep a state that a second run would advance, so they are not even tried.
_STATEFUL_CLASSES = {"RNNBase", "SpectralNorm"}
_STATEFUL_PACKAGES = ("paddle.nn.quant", "paddle.quantization", "paddleslim")


def blocks_of(model: Layer) -> list[Layer]:
    """Layers that are made of a few convolutions or linear layers, such as a residual block or a decoder layer."""
    return [
        layer
        for layer in model.sublayers()
        if layer.sublayers()
        and 1 <= _weights_in(layer) <= _MOST_WEIGHTS
        and not any(map(_is_left_out, layer.sublayers(include_self=True)))
    ]


def _weights_in(layer: Layer) -> int:
    return sum(parameter.ndim > 1 for parameter in layer.parameters())


def _is_left_out(layer: Layer) -> bool:
    kind = type(layer)
    if kind.__module__.startswith(_STATEFUL_PACKAGES) or _STATEFUL_CLASSES & {base.__name__ for base in kind.__mro__}:
        return True
    methods = [inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value)]
    # A layer that calls Paddle's own `recompute` saves its memory already.
    return any("recompute" in method.__code__.co_names for method in methods if method.__name__ != "__init__")


def takes_plain_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A layer that is given a dict has the whole batch, as a head that computes its own loss does. It is left alone."""
    import paddle

    values = [*args, *kwargs.values()]
    plain = (paddle.Tensor, numbers.Number, str, type(None))
    return not any(isinstance(value, dict) for value in values) and all(isinstance(v, plain) for v in leaves(values))
