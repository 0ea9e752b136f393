"""Describes a layer's arguments without holding their memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .arguments import Arguments, leaves, with_leaves
from .backend import Backend

__all__ = ["MapShape", "Signature", "is_map", "is_plain"]

_SMALL_TENSOR = 8192  # values. Enough for an image's size, or for one gate a channel


def is_map(backend: Backend, value: Any) -> bool:
    return backend.is_tensor(value) and len(value.shape) == 4 and value.shape[2] > 1 and backend.is_float(value)


def is_plain(backend: Backend, value: Any) -> bool:
    """Whether a value that is not a map can be the same for every band."""
    if backend.is_tensor(value) or isinstance(value, np.ndarray):
        has_rows = len(value.shape) > 2 and value.shape[-2] > 1
        return not has_rows and math.prod(value.shape) <= _SMALL_TENSOR
    return value is None or isinstance(value, (bool, int, float, str))


@dataclass(frozen=True)
class MapShape:
    batch: int
    channels: int
    height: int
    width: int
    dtype: Any

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.channels, self.height, self.width


@dataclass(frozen=True)
class Signature:
    """Arguments in which each map has been replaced by its `MapShape`."""

    template: Arguments

    @classmethod
    def of(cls, backend: Backend, arguments: Arguments) -> Signature | None:
        """None if the arguments hold no map, or hold something that cannot be cut into bands."""
        values = leaves(arguments)
        others = [value for value in values if not is_map(backend, value)]
        if len(others) == len(values) or not all(is_plain(backend, value) for value in others):
            return None
        for index, value in enumerate(values):
            if is_map(backend, value):
                batch, channels, height, width = value.shape
                values[index] = MapShape(batch, channels, height, width, value.dtype)
        return cls(with_leaves(arguments, values))

    @property
    def maps(self) -> list[MapShape]:
        return [value for value in leaves(self.template) if isinstance(value, MapShape)]

    @property
    def height(self) -> int:
        """Of the tallest map."""
        return max(shape.height for shape in self.maps)

    @property
    def size(self) -> int:
        """The values in all maps."""
        return sum(math.prod(shape.shape) for shape in self.maps)

    @property
    def options(self) -> tuple[Any, ...]:
        """The numbers, strings and flags among the arguments."""
        return tuple(value for value in leaves(self.template) if isinstance(value, (int, float, str)))

    def filled(self, maps: list[Any]) -> Arguments:
        """The arguments, with these values in place of the maps."""
        remaining = iter(maps)
        values = [next(remaining) if isinstance(value, MapShape) else value for value in leaves(self.template)]
        arguments: Arguments = with_leaves(self.template, values)
        return arguments

    def resized(self, heights: list[int], widths: list[int]) -> Signature:
        shapes = [replace(shape, height=h, width=w) for shape, h, w in zip(self.maps, heights, widths)]
        return Signature(self.filled(shapes))
