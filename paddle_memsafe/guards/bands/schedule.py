"""Which rows each operator makes at each step of a sweep, and the memory that this takes.

Every figure is an array with one entry for each step.
"""

from __future__ import annotations

import math

import numpy as np

from .graph import Node
from .operators import POINT, Geometry
from .stages import Stage

__all__ = ["Schedule"]


class Schedule:
    """`share` is the part of the image that one step moves on by. No operator's scratch exceeds `most_scratch`."""

    def __init__(self, stage: Stage, axis: int, share: float, most_scratch: int) -> None:
        self.stage, self.axis, self._most_scratch = stage, axis, most_scratch
        self.readers: dict[Node, list[Node]] = {node: [] for node in stage.swept}
        """In the sweep, and in order."""
        for node in stage.swept:
            for source in dict.fromkeys(node.inputs):
                if source in self.readers:
                    self.readers[source].append(node)
        self.made = self._made(share)
        """The rows of each map that have been made by the end of each step."""
        self.dropped = {node: self._dropped(node) for node in stage.swept}
        """The rows that nothing will read after each step."""

    @property
    def steps(self) -> int:
        return len(self.made[self.stage.swept[0]])

    def geometry(self, node: Node) -> Geometry:
        geometry = node.geometry(self.axis)
        assert geometry
        return geometry

    def rows_at_once(self, node: Node) -> int:
        """A step of an operator that needs much scratch is made in parts."""
        rows = max(1, self._most_scratch // max(1, node.scratch_per_row(self.axis)))
        return max(rows, self.geometry(node).up)

    def calls(self) -> int:
        return sum(int(np.count_nonzero(np.diff(made, prepend=0))) for made in self.made.values())

    def peak(self) -> int:
        """The most bytes at once, apart from the whole maps."""
        axis, kept = self.axis, self.stage.kept
        level = np.zeros(self.steps, np.int64)
        for node in self.stage.swept:
            if node not in kept:
                level[1:] += (self.made[node] - self.dropped[node])[:-1] * node.row_bytes(axis)
        peak = level.copy()
        for node in self.stage.swept:
            rows = np.diff(self.made[node], prepend=0)
            np.maximum(peak, level + self._while_running(node, rows), out=peak)
            if node not in kept:
                level += rows * node.row_bytes(axis)
            for source in dict.fromkeys(node.inputs):
                if source in self.readers and source not in kept and self.readers[source][-1] is node:
                    level -= np.diff(self.dropped[source], prepend=0) * source.row_bytes(axis)
            if not self.readers[node] and node not in kept:  # a reduction takes these rows, and copies them twice
                np.maximum(peak, level + 2 * rows * node.row_bytes(axis), out=peak)
                level -= rows * node.row_bytes(axis)
        return int(peak.max())

    def _while_running(self, node: Node, rows: np.ndarray) -> np.ndarray:
        """The bytes of its copied inputs, its scratch and its output."""
        axis, geometry = self.axis, self.geometry(node)
        part = np.minimum(rows, self.rows_at_once(node))
        read = geometry.stop_read(part) - geometry.first_read(0) + (geometry.up > 1)
        is_cropped = not geometry.is_unpadded and geometry != POINT
        made = (read * geometry.up // geometry.down + geometry.before + geometry.after) if is_cropped else part
        size = made * (node.row_bytes(axis) + node.scratch_per_row(axis))
        size += np.where((part < rows) | is_cropped, rows * node.row_bytes(axis), 0)
        for source in node.inputs:
            if not node.broadcasts(source, axis):
                is_in_step = geometry == POINT and source in self.readers and source not in self.stage.kept
                is_shared = is_in_step and len(self.readers[source]) == 1 and self.geometry(source).up == 1
                size += np.where(is_shared & (part == rows), 0, read * source.row_bytes(axis))
        return np.where(rows > 0, size, 0)

    def _made(self, share: float) -> dict[Node, np.ndarray]:
        """The last map's rows are counted from below zero, so that the first maps get their head start band by band."""
        last = self.stage.swept[-1]
        at_start = self._needed(np.zeros(1, np.int64))
        lead = max(int(rows[0]) / node.shape[self.axis] for node, rows in at_start.items())
        steps = np.arange(-math.ceil(lead / share), math.ceil(1 / share) + 2)
        made = {}
        for node, rows in self._needed(np.ceil(steps * share * last.shape[self.axis]).astype(np.int64)).items():
            made[node] = np.clip(rows, 0, node.shape[self.axis])
            made[node][-1] = node.shape[self.axis]  # with rows that nothing in this sweep reads
        return made

    def _needed(self, of_last: np.ndarray) -> dict[Node, np.ndarray]:
        """The rows of each map that are needed for so many rows of the last, as if the image had no edges."""
        needed: dict[Node, np.ndarray] = {}
        for node in reversed(self.stage.swept):
            stops = [self.geometry(reader).stop_read(needed[reader]) for reader in self.readers[node]] or [of_last]
            up = self.geometry(node).up
            needed[node] = -(-np.maximum.reduce(stops) // up) * up
        return needed

    def _dropped(self, node: Node) -> np.ndarray:
        length, dropped = node.shape[self.axis], self.made[node]
        for reader in self.readers[node]:
            geometry, made = self.geometry(reader), self.made[reader]
            first = np.clip(geometry.first_read(made), 0, geometry.last_start(length))
            dropped = np.minimum(dropped, np.where(made < reader.shape[self.axis], first, length))
        return dropped
