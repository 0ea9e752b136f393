"""Runs a plan."""

from __future__ import annotations

from typing import Any

from .graph import Node
from .planning import BandsDoNotFit, Plan
from .reductions import Reducer
from .rows import Arrays, Rows
from .schedule import Schedule

__all__ = ["evaluate"]


def evaluate(plan: Plan, arrays: Arrays) -> None:
    """Give the plan's targets their values, and the wanted maps that it keeps."""
    whole: dict[Node, Any] = {}
    for stage, schedule in plan.steps:
        whole.update({node: node.value for node in stage.reads if node.value is not None})
        if schedule:
            _Sweep(schedule, arrays, whole).run()
        else:
            assert stage.root.kernel
            whole[stage.root] = stage.root.kernel(None, [whole[source] for source in stage.root.inputs])
            _check_shape(whole[stage.root], stage.root.shape)
        for node in stage.frees:
            del whole[node]
    for node in {*plan.targets, *plan.wanted}.intersection(whole):
        node.settle(whole[node])


class _Sweep:
    """Reads the maps in `whole`, and adds those that the stage keeps."""

    def __init__(self, schedule: Schedule, arrays: Arrays, whole: dict[Node, Any]) -> None:
        self._schedule, self._arrays, self._whole, self._axis = schedule, arrays, whole, schedule.axis
        stage = self._stage = schedule.stage
        whole.update({node: arrays.empty(list(node.shape), node.dtype) for node in stage.kept})
        self._rows = {node: Rows(node, self._axis, arrays, whole[node]) for node in stage.reads | stage.kept}
        self._rows.update({node: Rows(node, self._axis, arrays) for node in stage.swept if node not in stage.kept})

    def run(self) -> None:
        schedule, stage, root = self._schedule, self._stage, self._stage.root
        assert root.operator
        reducer = Reducer(root.operator.reduction) if root.operator.reduction else None
        made = {node: [0, *rows.tolist()] for node, rows in schedule.made.items()}
        last_reads = {node: self._last_read_by(node) for node in stage.swept}
        for step in range(schedule.steps):
            for node in stage.swept:
                if rows := range(made[node][step], made[node][step + 1]):
                    self._make(node, rows)
                for source in last_reads[node]:
                    self._rows[source].drop_before(int(schedule.dropped[source][step]))
            if reducer and rows:
                reducer.add(self._arrays.to_numpy(self._rows[node].read(rows)))
                if node not in stage.kept:
                    self._rows[node].drop_before(rows.stop)
        if reducer:
            self._whole[root] = self._arrays.from_numpy(reducer.result(), root.dtype)

    def _last_read_by(self, node: Node) -> list[Node]:
        readers = self._schedule.readers
        passing = (source for source in set(node.inputs) if source in readers and source not in self._stage.kept)
        return [source for source in passing if readers[source][-1] is node]

    def _make(self, node: Node, rows: range) -> None:
        """Make these rows of a map, in parts if the operator needs much scratch."""
        is_kept, at_once = node in self._stage.kept, self._schedule.rows_at_once(node)
        target, origin = (self._whole[node], 0) if is_kept else (None, rows.start)
        for start in range(rows.start, rows.stop, at_once):
            part = range(start, min(start + at_once, rows.stop))
            output, useful = self._run_operator(node, part)
            if target is None and part == rows and len(useful) == output.shape[self._axis]:
                target = output
            else:
                target = self._rows[node].new_piece(len(rows)) if target is None else target
                self._arrays.copy(target, part.start - origin, output, useful, self._axis)
            del output
        if not is_kept:
            self._rows[node].add(rows, target)

    def _run_operator(self, node: Node, rows: range) -> tuple[Any, range]:
        """The operator's output for a band, and where in it those rows of the map are."""
        axis, geometry = self._axis, self._schedule.geometry(node)
        first, stop, offset = geometry.first_read(rows.start), geometry.stop_read(rows.stop), rows.start
        if not geometry.is_unpadded:
            length = max(source.shape[axis] for source in node.inputs)
            first, stop = min(max(0, first), geometry.last_start(length)), min(stop, length)
            offset = first * geometry.up // geometry.down
        inputs = [
            self._whole[source] if node.broadcasts(source, axis) else self._rows[source].as_input(range(first, stop))
            for source in node.inputs
        ]
        assert node.kernel
        output, useful = node.kernel(axis, inputs), range(rows.start - offset, rows.stop - offset)
        expected = list(node.shape)
        expected[axis] = len(rows) if geometry.is_unpadded else max(useful.stop, output.shape[axis])
        _check_shape(output, expected)
        return output, useful


def _check_shape(output: Any, expected: Any) -> None:
    if list(output.shape) != list(expected):
        raise BandsDoNotFit  # the table is wrong for this release of the framework, so its bands cannot be trusted
