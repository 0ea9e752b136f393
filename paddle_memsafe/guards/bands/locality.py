"""Finds out by experiment whether a layer is local, and its halo and alignment.

The layer runs three times on narrow random maps: whole, on a window at the top, and on a window at the bottom.

    rows      whole    top window    bottom window
    quiet     ######     ######
    quiet     ######     ??????      <- differs from the whole run: this is the halo
    loud      ######
    quiet     ######                    ??????
    quiet     ######                    ######

The layer is local if each window agrees with the whole run everywhere but near its cut. The rows between the windows
hold large values, so that even a maximum notices when they are missing.

Comparing only the final outputs would be unsafe. A dead ReLU or a saturated gate can hide a dependence on one input
that shows on another. So the inputs and outputs of every layer inside are compared too, and each output is then
replaced by fresh random values: the same in all runs, except in the rows that were found to differ. A difference thus
never fades, and the result does not depend on the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ...shortages import shortage_of
from .arguments import Arguments, leaves, with_leaves
from .backend import Backend
from .geometry import Geometry, count_units
from .signature import Signature, is_map
from .trace import Call

__all__ = ["find_geometry", "least_unit"]

# In units. Each is one less than a prime, so that the rows between two windows' starts hide no stride.
_WINDOWS = (10, 22, 46, 96)
_FIRST_WINDOW_ROWS = 64  # the first window is the lowest of those with this many rows, but at most the second
_MAX_UNIT = 256
_MIN_WIDTH = 8
_PROJECTIONS = 4


class _NotLocal(Exception):
    pass


class _WindowTooLow(Exception):
    """No row of some map agrees. The layer is not local, or its halo is as tall as the window."""


class _Misaligned(Exception):
    def __init__(self, factor: int) -> None:
        self.factor = factor
        """By which the unit must grow."""


def least_unit(call: Call) -> int:
    """The stride that the trace shows, in rows of the tallest input. The true unit is a multiple of this."""
    assert call.signature
    return 1 << int(math.log2(call.signature.height / call.min_height + 0.25))


def find_geometry(
    backend: Backend, call: Call, signature: Signature, max_bytes: float, max_halo: float
) -> Geometry | None:
    """The geometry of `call` for maps of these heights, or None if it cannot be confirmed to be local.

    A halo of over `max_halo` rows on each side is not sought. Raises MemoryError if an experiment would take more than
    `max_bytes`.
    """
    assert call.signature
    scales = [round(signature.height / shape.height) for shape in signature.maps]
    unit = math.lcm(least_unit(call), *scales)
    windows = list(_WINDOWS if _WINDOWS[0] * unit >= _FIRST_WINDOW_ROWS else _WINDOWS[1:])
    while windows and unit <= min(_MAX_UNIT, signature.height // 2):
        experiment = _Experiment(backend, signature, tuple(unit // scale for scale in scales), windows[0])
        needed = (call.peak + 3 * call.input_bytes) * experiment.signature.size / call.signature.size
        if needed > max_bytes:
            raise MemoryError
        try:
            return replace(experiment.run(call.layer, backend.forward_of(call.layer)), experiment_bytes=needed)
        except _NotLocal:
            return None
        except _WindowTooLow:
            if windows.pop(0) * unit > max_halo:
                return None
        except _Misaligned as misaligned:
            unit *= misaligned.factor
        except Exception as error:  # as when maps are joined whose sizes must be multiples of something larger
            if shortage_of(error):
                raise
            unit *= 2
    return None


@dataclass(frozen=True)
class _Seen:
    """What is kept of a tensor from the whole run."""

    shape: tuple[int, ...]
    rows: np.ndarray
    """A few random projections of each row. A tensor that is not a map counts as one row."""
    sizes: np.ndarray
    """The norm of each row."""


class _Margin(NamedTuple):
    """The rows of a map, counted from the window's cut, that differ from the whole run's."""

    rows: int
    rows_per_unit: int


class _Experiment:
    def __init__(self, backend: Backend, signature: Signature, input_rows: tuple[int, ...], window: int) -> None:
        self._backend = backend
        self._input_rows = input_rows
        self._units = 2 * window + 1
        self._removed_units = window + 1
        self.signature = self._narrow(signature)
        self._seen: list[_Seen] = []
        self._is_top: bool | None = None
        """Which window is running. None during the whole run."""
        self._position = 0

    def _narrow(self, signature: Signature) -> Signature:
        """Whole units are added or taken away, so the rows and columns that are left over stay the same."""
        heights, widths = [shape.height for shape in signature.maps], [shape.width for shape in signature.maps]
        extra_rows = count_units(heights, self._input_rows) - self._units
        kept_columns = max(2, math.ceil(_MIN_WIDTH / max(self._input_rows)))
        extra_columns = max(0, count_units(widths, self._input_rows) - kept_columns)
        return signature.resized(
            [height - extra_rows * rows for height, rows in zip(heights, self._input_rows)],
            [width - extra_columns * rows for width, rows in zip(widths, self._input_rows)],
        )

    def run(self, layer: Any, forward: Callable[..., Any]) -> Geometry:
        heights = self._run_whole(forward)
        bottom_margins, top_margins = self._run_window(forward, is_top=True), self._run_window(forward, is_top=False)
        above = max(math.ceil(margin.rows / margin.rows_per_unit) for margin in top_margins)
        below = 0
        for height, (wrong_rows, rows_per_unit) in zip(heights, bottom_margins):
            spare_rows = height - self._units * rows_per_unit  # negative for a convolution with no padding
            below = max(below, math.ceil((wrong_rows - spare_rows + 1) / rows_per_unit))
        output_rows = tuple(margin.rows_per_unit for margin in top_margins)
        return Geometry(self._input_rows, output_rows, above, below, self._convolves_rows(layer, forward))

    def _run_whole(self, forward: Callable[..., Any]) -> list[int]:
        """Returns the heights of the output maps."""
        return [value.shape[2] for value in self._run(forward) if is_map(self._backend, value)]

    def _run_window(self, forward: Callable[..., Any], is_top: bool) -> list[_Margin]:
        """Returns the margins of the output maps."""
        self._is_top, self._position = is_top, 0
        margins = self._compare(self._run(forward))
        if self._position != len(self._seen) or not any(margins):
            raise _NotLocal
        return [margin for margin in margins if margin]

    def _run(self, forward: Callable[..., Any]) -> list[Any]:
        backend = self._backend
        values = [
            self._random_map(index, shape.shape, rows)
            for index, (shape, rows) in enumerate(zip(self.signature.maps, self._input_rows))
        ]
        maps = [backend.from_numpy(array, shape.dtype) for array, shape in zip(values, self.signature.maps)]
        before = [_see(backend, tensor).rows for tensor in maps]
        arguments = self.signature.filled(maps)
        given = leaves(arguments)
        with backend.intercepting(self._on_call):
            outputs = leaves(arguments.apply(forward))
        # The caller would not see what a layer does to a band's arguments.
        is_rearranged = list(map(id, leaves(arguments))) != list(map(id, given))
        if is_rearranged or not all(np.array_equal(_see(backend, t).rows, rows) for t, rows in zip(maps, before)):
            raise _NotLocal
        if self._is_top is None:
            self._compare(outputs)
        return outputs

    def _on_call(self, layer: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
        input_margins = [margin for margin in self._compare(leaves(arguments)) if margin]
        wrong_units = max((margin.rows / margin.rows_per_unit for margin in input_margins), default=0)
        output = arguments.apply(forward)
        values, position = leaves(output), self._position
        tensors = [index for index, value in enumerate(values) if self._backend.is_tensor(value)]
        for offset, (index, margin) in enumerate(zip(tensors, self._compare(values))):
            if is_map(self._backend, values[index]) and (margin or self._is_top is None):
                values[index] = self._refreshed(values[index], position + offset, margin, wrong_units)
        return with_leaves(output, values)

    def _refreshed(self, tensor: Any, position: int, margin: _Margin | None, wrong_input_units: float) -> Any:
        """Random values in place of a layer's output. Rows that differed, in it or in its input, still differ."""
        whole_shape = self._seen[position].shape
        rows_per_unit = margin.rows_per_unit if margin else round(whole_shape[2] / self._units)
        values = self._random_map(len(self._input_rows) + position, whole_shape, rows_per_unit)
        if margin:
            wrong_rows = min(values.shape[2], max(margin.rows, int(wrong_input_units * margin.rows_per_unit)))
            _make_loud(values[:, :, values.shape[2] - wrong_rows :] if self._is_top else values[:, :, :wrong_rows])
        return self._backend.from_numpy(values, tensor.dtype)

    def _random_map(self, seed: int, whole_shape: Sequence[int], rows_per_unit: int) -> np.ndarray:
        """The rows that the current run sees of a map with loud rows between the two windows."""
        values = np.random.default_rng(seed).random(whole_shape, np.float32) * 4 - 2
        removed = self._removed_units * rows_per_unit
        top_stop = whole_shape[2] - removed
        # Where a map has spare rows the two windows overlap, and the loud row is the first below the top one.
        _make_loud(values[:, :, top_stop : top_stop + 1])
        _make_loud(values[:, :, max(0, removed - 1) : removed])
        if self._is_top is None:
            return values
        return np.ascontiguousarray(values[:, :, :top_stop] if self._is_top else values[:, :, removed:])

    def _compare(self, values: list[Any]) -> list[_Margin | None]:
        """For each tensor, its margin, or None if it does not have the input's rows. The whole run only takes notes."""
        margins: list[_Margin | None] = []
        for tensor in filter(self._backend.is_tensor, values):
            seen = _see(self._backend, tensor)
            if self._is_top is None:
                self._seen.append(seen)
                margins.append(None)
            elif self._position < len(self._seen):
                margins.append(self._margin(self._seen[self._position], seen))
            else:
                raise _NotLocal
            self._position += 1
        return margins

    def _margin(self, whole: _Seen, part: _Seen) -> _Margin | None:
        if whole.shape == part.shape:
            if self._rows_that_differ(whole, part, slice(None)).any():
                raise _NotLocal
            return None
        if len(part.rows) == 1 and len(whole.rows) > 1:
            raise _WindowTooLow
        if len(whole.rows) == 1 or whole.shape[:2] + whole.shape[3:] != part.shape[:2] + part.shape[3:]:
            raise _NotLocal
        height = part.shape[2]
        rows_per_unit = Fraction(whole.shape[2] - height, self._removed_units)
        if rows_per_unit.denominator > 1:
            raise _Misaligned(max(2, rows_per_unit.limit_denominator(4).denominator))
        if rows_per_unit != round(whole.shape[2] / self._units):  # unpadded layers have cut off too many rows
            raise _WindowTooLow
        differs = self._rows_that_differ(whole, part, slice(None, height) if self._is_top else slice(-height, None))
        from_cut = differs[::-1] if self._is_top else differs
        wrong_rows = int(np.flatnonzero(from_cut).max(initial=-1)) + 1
        if wrong_rows > height - 2 * rows_per_unit:  # a dilated kernel skips rows, so some must be left to spare
            raise _WindowTooLow
        return _Margin(wrong_rows, int(rows_per_unit))

    def _rows_that_differ(self, whole: _Seen, part: _Seen, rows: slice) -> np.ndarray:
        allowed = self._backend.rounding() * np.maximum(whole.sizes[rows], np.median(whole.sizes))
        return ~(np.abs(whole.rows[rows] - part.rows).max(axis=1) <= allowed)

    def _convolves_rows(self, layer: Any, forward: Callable[..., Any]) -> bool:
        """Whether the backend's shortcut for a plain convolution gives this layer's output."""
        backend, shape = self._backend, self.signature.maps[0]
        if not backend.is_plain_convolution(layer):
            return False
        self._is_top = None
        x = backend.from_numpy(self._random_map(0, shape.shape, 0), shape.dtype)
        whole = _see(backend, forward(x))
        height = whole.shape[2]
        for start, stop in ((0, 2), (height // 2, height // 2 + 2), (height - 2, height + 2)):
            part = _see(backend, backend.convolve_rows(layer, x, start, stop))
            if len(part.rows) != 2 or self._rows_that_differ(whole, part, slice(start, stop)).any():
                return False
        return True


def _make_loud(values: np.ndarray) -> None:
    values[...] = 2 * np.abs(values) + 4


def _see(backend: Backend, tensor: Any) -> _Seen:
    values = backend.to_numpy(tensor)
    rows = np.moveaxis(values, 2, 0).reshape(values.shape[2], -1) if values.ndim == 4 else values.reshape(1, -1)
    directions = np.random.default_rng(0).random((rows.shape[1], _PROJECTIONS), np.float32) * 2 - 1
    with np.errstate(all="ignore"):
        return _Seen(values.shape, rows @ directions, np.linalg.norm(rows, axis=1))
