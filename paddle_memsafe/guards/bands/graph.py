"""Maps that have yet to be computed, and what each is computed from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Optional

from .operators import POINT, Geometry, Operator, Shape

__all__ = ["HEIGHT", "WIDTH", "Kernel", "Node", "pending_ancestors"]

HEIGHT, WIDTH = 2, 3
Kernel = Callable[[Optional[int], list[Any]], Any]
"""Runs an operator on its inputs. They are bands along the axis that it is given, or whole maps if that is None."""
_numbers = itertools.count()


class Node:
    """One map. It has either a `value`, or the operator and the inputs that will give it one."""

    __slots__ = ("__weakref__", "dtype", "inputs", "itemsize", "kernel", "number", "operator", "shape", "value")

    def __init__(
        self,
        shape: Shape,
        dtype: Any,
        itemsize: int,
        value: Any = None,
        operator: Operator | None = None,
        kernel: Kernel | None = None,
        inputs: Sequence[Node] = (),
    ) -> None:
        self.shape, self.dtype, self.itemsize = shape, dtype, itemsize
        self.value, self.operator, self.kernel, self.inputs = value, operator, kernel, inputs
        self.number = next(_numbers)
        """Higher than that of each of its inputs."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def row_bytes(self, axis: int) -> int:
        return self.bytes // self.shape[axis]

    def scratch_per_row(self, axis: int) -> int:
        assert self.operator
        return int(self.operator.scratch * self.shape[HEIGHT + WIDTH - axis] * self.itemsize)

    def geometry(self, axis: int) -> Geometry | None:
        """None if it cannot be made in bands along this axis. Nor can a map of one row."""
        assert self.operator
        return self.operator.along[axis - HEIGHT] if self.shape[axis] > 1 else None

    def broadcasts(self, source: Node, axis: int) -> bool:
        """Whether every band of this map reads the one row of that input."""
        return source.shape[axis] == 1 and self.geometry(axis) == POINT

    def settle(self, value: Any) -> None:
        """Give it its value for good. What it was computed from can then be freed."""
        self.value, self.operator, self.kernel, self.inputs = value, None, None, ()


def pending_ancestors(nodes: Iterable[Node], stops_at: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Those of `nodes` and of their ancestors that have no value, each after its inputs."""
    found: set[Node] = set()
    waiting = [node for node in nodes if node.value is None]
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += [source for source in node.inputs if source.value is None and not stops_at(source)]
    return sorted(found, key=lambda node: node.number)
