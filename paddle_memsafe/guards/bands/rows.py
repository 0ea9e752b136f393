"""Holds the rows of a map that a sweep will still read."""

from __future__ import annotations

from collections import deque
from typing import Any, Protocol

import numpy as np

from .graph import Node

__all__ = ["Arrays", "Disposable", "NumpyArrays", "Rows", "rows_of"]


class Arrays(Protocol):
    """All that a sweep needs from a framework, apart from the operators themselves."""

    def empty(self, shape: list[int], dtype: Any) -> Any: ...

    def zeros(self, shape: list[int], dtype: Any) -> Any: ...

    def copy(self, target: Any, at: int, source: Any, rows: range, axis: int) -> None:
        """Write those rows of `source` into `target`, from row `at` on."""

    def give_away(self, array: Any) -> Any:
        """The form in which an operator gets a copy that nothing else will read."""

    def to_numpy(self, array: Any) -> np.ndarray: ...

    def from_numpy(self, values: np.ndarray, dtype: Any) -> Any: ...


def rows_of(start: int, count: int, axis: int) -> tuple[slice, ...]:
    """The index of some rows of a map."""
    return (*[slice(None)] * axis, slice(start, start + count))


class Disposable(np.ndarray):
    """An input that its operator may overwrite."""


class NumpyArrays:
    def empty(self, shape: list[int], dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def zeros(self, shape: list[int], dtype: Any) -> np.ndarray:
        return np.zeros(shape, dtype)

    def copy(self, target: np.ndarray, at: int, source: np.ndarray, rows: range, axis: int) -> None:
        target[rows_of(at, len(rows), axis)] = source[rows_of(rows.start, len(rows), axis)]

    def give_away(self, array: np.ndarray) -> np.ndarray:
        return array.view(Disposable)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def from_numpy(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        return values.astype(dtype)


class Rows:
    """Consecutive pieces of one map. A whole map is a single piece."""

    def __init__(self, node: Node, axis: int, arrays: Arrays, whole: Any = None) -> None:
        self._node, self._axis, self._arrays = node, axis, arrays
        self._pieces: deque[tuple[range, Any]] = deque([] if whole is None else [(range(node.shape[axis]), whole)])

    def new_piece(self, count: int, zeroed: bool = False) -> Any:
        shape = list(self._node.shape)
        shape[self._axis] = count
        return (self._arrays.zeros if zeroed else self._arrays.empty)(shape, self._node.dtype)

    def add(self, rows: range, piece: Any) -> None:
        self._pieces.append((rows, piece))

    def read(self, rows: range) -> Any:
        """Rows beyond the map's edges are zeros. Nothing is copied if one piece holds just these rows."""
        inside = range(max(0, rows.start), min(self._node.shape[self._axis], rows.stop))
        overlapping = [
            (held, piece) for held, piece in self._pieces if held.start < rows.stop and rows.start < held.stop
        ]
        if overlapping and overlapping[0][0] == rows:
            return overlapping[0][1]
        result, missing = self.new_piece(len(rows), zeroed=len(inside) < len(rows)), len(inside)
        for held, piece in overlapping:
            first, stop = max(held.start, rows.start), min(held.stop, rows.stop)
            self._arrays.copy(
                result, first - rows.start, piece, range(first - held.start, stop - held.start), self._axis
            )
            missing -= stop - first
        assert not missing, "a sweep read a row that it does not hold"
        return result

    def as_input(self, rows: range) -> Any:
        band = self.read(rows)
        return band if any(band is piece for _, piece in self._pieces) else self._arrays.give_away(band)

    def drop_before(self, row: int) -> None:
        while self._pieces and self._pieces[0][0].stop <= row:
            self._pieces.popleft()
        if self._pieces and self._pieces[0][0].start < row:
            rest = range(row, self._pieces[0][0].stop)
            self._pieces[0] = rest, self.read(rest)
