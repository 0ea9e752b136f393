"""Follows an image's `(height, width)` through a list of transforms. Each frontend has a table of its trainer's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import MemSafeError

__all__ = ["ResizeRule", "Size", "Transform", "TransformTable", "largest", "pair", "rounded_up", "transforms_of"]

Size = tuple[int, int]
Transform = tuple[str, Mapping[str, Any]]
"""A transform's name and options."""
Step = Callable[[Size, Mapping[str, Any]], Size]
"""The size after a transform with these options. A random transform gives its largest outcome."""


@dataclass(frozen=True)
class TransformTable:
    resizes: Mapping[str, Step]
    pads: Mapping[str, Step]
    never_enlarging: str
    """A pattern for the names of the other transforms that are known, and that leave the image no larger."""


class ResizeRule:
    """Call it with an image's size to get the network's input size."""

    def __init__(self, transforms: Sequence[Transform], table: TransformTable, where: str) -> None:
        self._where = where
        self._steps: list[tuple[str, Step, Mapping[str, Any]]] = []
        self.unknown: list[str] = []
        """Transforms that are not in the table and come after the last resize. They are taken to change nothing."""
        for name, options in transforms:
            if name in table.resizes:
                self._steps.append((name, table.resizes[name], options))
                self.unknown.clear()
            elif name in table.pads:
                self._steps.append((name, table.pads[name], options))
            elif not re.fullmatch(table.never_enlarging, name):
                self.unknown.append(name)
        self._cached = functools.lru_cache(maxsize=4096)(self._apply)
        self((480, 640))  # so that bad options are refused before any image is read

    def __call__(self, size: Size) -> Size:
        return self._cached(size)

    def _apply(self, size: Size) -> Size:
        for name, step, options in self._steps:
            try:
                height, width = step(size, options)
                size = max(1, int(height)), max(1, int(width))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                message = f"{self._where}: {name} cannot work with the options {dict(options)!r:.200}"
                raise MemSafeError(message) from None
            if max(size) > 1 << 48:
                raise MemSafeError(f"{self._where}: the options of {name} give an impossible size")
        return size


def transforms_of(items: Any, where: str) -> list[Transform]:
    """A config's list of `- Name: {options}`."""
    if not isinstance(items, (list, tuple)) or not all(isinstance(item, Mapping) for item in items):
        raise MemSafeError(f"{where} must be a list of NAME: OPTIONS entries")
    transforms = [(str(name), options or {}) for item in items for name, options in item.items()]
    for name, options in transforms:
        if not isinstance(options, Mapping):
            raise MemSafeError(f"{where}: the options of {name} must be KEY: VALUE pairs, not {options!r:.80}")
    return transforms


def pair(value: Any) -> Size:
    """Two sides from an option that gives one number or two."""
    first, second = (value, value) if isinstance(value, (int, float, str)) else value
    return int(float(first)), int(float(second))


def rounded_up(size: Size, stride: Any) -> Size:
    return math.ceil(size[0] / int(stride)) * int(stride), math.ceil(size[1] / int(stride)) * int(stride)


def largest(sizes: Iterable[Size]) -> Size:
    return max(sizes, key=math.prod)
