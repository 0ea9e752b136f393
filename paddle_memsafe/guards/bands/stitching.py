"""Runs one local layer band by band, and joins the outputs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .arguments import Arguments, leaves, with_leaves
from .backend import Backend
from .geometry import Band, count_units
from .planning import InBands
from .signature import is_map

__all__ = ["BandsDisagree", "run_in_bands"]


class BandsDisagree(Exception):
    """Two bands gave different values for the same row, so the layer is not as local as its geometry says."""


def run_in_bands(backend: Backend, plan: InBands, layer: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
    """What `forward` would return for `arguments`. Raises BandsDisagree."""
    geometry = plan.geometry
    maps = [value for value in leaves(arguments) if is_map(backend, value)]
    units = count_units([value.shape[2] for value in maps], geometry.input_rows)
    bands = list(geometry.bands(units, plan.max_kept))
    if geometry.is_convolution:
        return _convolve(backend, layer, maps[0], bands)
    stitcher = _Stitcher(backend, geometry.output_rows, units)
    for band in bands:
        pieces = iter(
            backend.copy_rows(value, band.read.start * rows, value.shape[2] - (units - band.read.stop) * rows)
            for value, rows in zip(maps, geometry.input_rows)
        )
        values = [next(pieces) if is_map(backend, value) else value for value in leaves(arguments)]
        stitcher.add(band, with_leaves(arguments, values).apply(forward))
        del values  # before the next band is copied
    return stitcher.output


def _convolve(backend: Backend, layer: Any, x: Any, bands: list[Band]) -> Any:
    """A convolution's unit is one output row. The last band comes first, since it shows the output's height."""
    output = None
    for band in reversed(bands):
        start = band.keep.start
        piece = backend.convolve_rows(layer, x, start, sys.maxsize if output is None else band.keep.stop)
        if piece is not None:
            if output is None:
                output = backend.empty([*piece.shape[:2], start + piece.shape[2], piece.shape[3]], piece.dtype)
            backend.write_rows(output, start, piece, range(piece.shape[2]))
        del piece
    return output


class _Stitcher:
    def __init__(self, backend: Backend, output_rows: tuple[int, ...], units: int) -> None:
        self._backend = backend
        self._output_rows = output_rows
        self._units = units
        self.output: Any = None
        self._seams: dict[int, np.ndarray] = {}
        """For each map, the last band's values for the first row of the next."""

    def add(self, band: Band, output: Any) -> None:
        backend = self._backend
        pieces = [value for value in leaves(output) if is_map(backend, value)]
        if len(pieces) != len(self._output_rows):
            raise BandsDisagree
        removed = self._units - len(band.read)
        shapes = [
            [*piece.shape[:2], piece.shape[2] + removed * rows, piece.shape[3]]
            for piece, rows in zip(pieces, self._output_rows)
        ]
        if self.output is None:
            empty = iter([backend.empty(shape, piece.dtype) for shape, piece in zip(shapes, pieces)])
            self.output = with_leaves(output, [next(empty) if is_map(backend, v) else v for v in leaves(output)])
        wholes = [value for value in leaves(self.output) if is_map(backend, value)]
        for index, (whole, piece, shape, rows) in enumerate(zip(wholes, pieces, shapes, self._output_rows)):
            if list(whole.shape) != shape:
                raise BandsDisagree
            offset, start = band.read.start * rows, band.keep.start * rows
            is_last = band.keep.stop == self._units
            stop = whole.shape[2] if is_last else band.keep.stop * rows
            if start:
                self._check_seam(self._seams[index], self._row(piece, start - offset))
            if not is_last:
                self._seams[index] = self._row(piece, stop - offset)
            backend.write_rows(whole, start, piece, range(start - offset, stop - offset))

    def _row(self, piece: Any, row: int) -> np.ndarray:
        return self._backend.to_numpy(self._backend.copy_rows(piece, row, row + 1))

    def _check_seam(self, expected: np.ndarray, found: np.ndarray) -> None:
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if not np.allclose(found, expected, rtol=0, atol=self._backend.rounding() * size, equal_nan=True):
            raise BandsDisagree
