"""Builds the graph of an exported model for one input, and hands it to the band engine."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .....guards.bands import BandsDoNotFit, Node, NumpyArrays, Tuning, evaluate, plan
from .....guards.bands.graph import HEIGHT
from .....guards.bands.operators import Operator, Reduction
from .footprint import output_shapes, scratch_of
from .pieces import Piece, operator_of
from .program import Program
from .roles import RESIZES, paddings_of
from .runners import Runners

__all__ = ["Call"]

_TUNING = Tuning(band_pixels=1 << 19, most_scratch=128 << 20, work_of_a_call=1e7)  # calling a predictor is costly
_COPIES_WHEN_WHOLE = 2  # of an unknown operation's inputs, the predictor's and some scratch; of outputs, its and ours
_SHAPES = {"shape": np.int32, "shape64": np.int64}


class Call:
    """Known pieces only add to the graph. It is evaluated where an unknown one needs its inputs, and at the end."""

    def __init__(
        self, program: Program, pieces: list[Piece], runners: Runners, is_on_cpu: bool, uses_onednn: bool, room: int
    ) -> None:
        self._is_on_cpu, self._uses_onednn = is_on_cpu, uses_onednn
        self._program, self._pieces, self._runners, self._room = program, pieces, runners, room
        self._mean = Reduction.MEAN_IN_ORDER if is_on_cpu else Reduction.MEAN
        self._nodes: dict[str, Node] = {}
        """The variables that a later piece will read, and the outputs."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        program, nodes = self._program, self._nodes
        nodes.update(zip(program.inputs, map(_node_with, inputs)))
        self._inputs = set(nodes.values())
        last_readers = {name: piece for piece in self._pieces for name in piece.inputs if name not in program.outputs}
        for piece in self._pieces:
            nodes.update(zip(piece.outputs, self._apply(piece, [nodes[name] for name in piece.inputs])))
            for name in piece.inputs:
                if last_readers.get(name) is piece:
                    del nodes[name]
        return self._values([nodes[name] for name in program.outputs])

    def _apply(self, piece: Piece, inputs: list[Node]) -> list[Node]:
        operator = operator_of(piece, self._program, [node.shape for node in inputs], self._mean, self._uses_onednn)
        if operator is None:
            return [_node_with(output) for output in self._run_unknown(piece, inputs)]
        kernel = functools.partial(_run_piece, self._runners, piece, self._band_paddings(piece, operator, inputs[0]))
        return [Node(operator.shape, np.float32, 4, operator=operator, kernel=kernel, inputs=inputs)]

    def _run_unknown(self, piece: Piece, inputs: list[Node]) -> list[np.ndarray]:
        kind = piece.operations[0].kind
        if kind in _SHAPES and inputs:
            return [np.array(inputs[0].shape, _SHAPES[kind])]
        needed = self._bytes_when_whole(piece, inputs)
        fits = self._held() + sum(node.bytes for node in inputs if node.value is None) + needed <= self._room
        if not fits and kind == "grid_sample" and [len(node.shape) for node in inputs] == [4, 4]:
            return [self._sample_in_strips(piece, *inputs)]
        return self._runners.run_once(piece, self._values(inputs, then_needed=needed))

    def _bytes_when_whole(self, piece: Piece, inputs: list[Node]) -> int:
        """Beside the inputs themselves."""
        head, given = piece.operations[0], dict(zip(piece.inputs, inputs))
        shapes = [given[name].shape if name in given else self._program.variables[name].shape for name in head.inputs]
        sizes = [node.value for node in inputs[1:] if head.kind in RESIZES and np.issubdtype(node.dtype, np.integer)]
        size = [int(length) for each in sizes for length in np.ravel(each)]
        outputs = output_shapes(head, self._program, shapes, size)
        made = sum(4 * math.prod(outputs[name]) for name in piece.outputs if name in outputs)
        read = sum(node.bytes for node in inputs)
        made = made if len(piece.operations) == 1 else max(read, 4 * max(map(math.prod, outputs.values())))
        return _COPIES_WHEN_WHOLE * (read + made) + scratch_of(head, shapes, list(outputs.values()))

    def _sample_in_strips(self, piece: Piece, image_node: Node, grid_node: Node) -> np.ndarray:
        """A pixel of `grid_sample`'s output depends on its own point of the grid, and on any part of the image."""
        batch, height, width, _ = grid_node.shape
        channels = image_node.shape[1]
        row = (batch, channels, 1, width)
        made = 4 * math.prod(row)
        per_row = scratch_of(piece.operations[0], [image_node.shape, grid_node.shape], [row])
        per_row += _COPIES_WHEN_WHOLE * (made + grid_node.bytes // height)
        is_shared = self._is_on_cpu and (image_node.value is None or image_node.value.flags.c_contiguous)
        kept = made * height + (0 if is_shared else image_node.bytes)
        image, grid = self._values([image_node, grid_node], then_needed=kept + per_row)
        rows = max(1, min(self._room - self._held() - kept, _TUNING.most_scratch) // per_row)
        image, output = np.ascontiguousarray(image), np.empty((batch, channels, height, width), image.dtype)
        for start in range(0, height, rows):
            output[:, :, start : start + rows] = self._runners.run(piece, [image, grid[:, start : start + rows]])[0]
        return output

    def _band_paddings(self, piece: Piece, operator: Operator, source: Node) -> dict[int | None, tuple[int, ...]]:
        """For each axis along which the band engine pads for the piece's head, the paddings that are left."""
        by_axis: dict[int | None, tuple[int, ...]] = {}
        for index, geometry in enumerate(operator.along):
            if geometry and geometry.is_unpadded:
                pairs = paddings_of(piece.operations[0], self._program, source.shape)
                pairs[index] = (0, 0)
                is_symmetric = all(before == after for before, after in pairs)
                by_axis[HEIGHT + index] = (pairs[0][0], pairs[1][0]) if is_symmetric else (*pairs[0], *pairs[1])
        return by_axis

    def _values(self, targets: Sequence[Node], then_needed: int = 0) -> list[np.ndarray]:
        """`then_needed` bytes must be free once the targets have their values."""
        pending = [node for node in dict.fromkeys(targets) if node.value is None]
        held = self._held()
        needed = held + sum(node.bytes for node in pending) + then_needed
        if then_needed and needed > self._room:
            raise BandsDoNotFit(needed)
        if pending:
            try:
                chosen = plan(pending, self._room - held, tuning=_TUNING)
            except BandsDoNotFit as error:
                raise BandsDoNotFit(error.needed and error.needed + held) from None
            evaluate(chosen, NumpyArrays())
        return [node.value for node in targets]

    def _held(self) -> int:
        """The bytes of the whole maps that have been made and are still needed."""
        return sum(
            node.bytes for node in _with_ancestors(self._nodes.values()) - self._inputs if node.value is not None
        )


def _with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.inputs
    return found


def _node_with(values: Any) -> Node:
    return Node(values.shape, values.dtype, values.itemsize, values)


def _run_piece(
    runners: Runners, piece: Piece, paddings: dict[int | None, tuple[int, ...]], axis: int | None, inputs: list[Any]
) -> np.ndarray:
    return runners.run(piece, inputs, paddings.get(axis))[0]
