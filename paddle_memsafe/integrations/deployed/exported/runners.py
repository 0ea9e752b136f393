"""Runs the pieces of a program, each in a predictor that is made when it is first needed."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import numpy as np

from .pieces import Piece
from .program import Program

__all__ = ["Engine", "Runners"]

_Paddings = Optional[tuple[int, ...]]


@dataclass(frozen=True)
class Engine:
    """What the user's predictor was made from."""

    program: Path
    weights: Path
    is_on_cpu: bool
    new_config: Callable[[str, str], Any]
    """A `paddle.inference.Config` with the same options, for another program and its weights."""


class Runners:
    def __init__(self, engine: Engine, program: Program, records: Mapping[str, memoryview]) -> None:
        self._engine, self._program, self._records = engine, program, records
        self._predictors: dict[tuple[Piece, _Paddings], Any] = {}

    def run(self, piece: Piece, inputs: Sequence[np.ndarray], paddings: _Paddings = None) -> list[np.ndarray]:
        """`paddings` replace those of the piece's head."""
        if (piece, paddings) not in self._predictors:
            self._predictors[piece, paddings] = self._create(piece, paddings)
        predictor = self._predictors[piece, paddings]
        try:
            for name, values in zip(piece.inputs, inputs):
                predictor.get_input_handle(name).copy_from_cpu(np.require(values, requirements="C"))
            predictor.run()
            return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
        finally:
            predictor.clear_intermediate_tensor()

    def _create(self, piece: Piece, paddings: _Paddings) -> Any:
        from paddle import inference

        program, (head, *tail) = self._program, piece.operations
        operations = [*piece.constants, program.with_paddings(head, list(paddings)) if paddings else head, *tail]
        weights = {name for operation in operations for name in operation.inputs if name in program.weights}
        # Paddle refuses a file with no weights.
        weights = weights or {min(program.weights, key=lambda name: len(self._records[program.weights[name]]))}
        with tempfile.TemporaryDirectory(prefix="memsafe-") as folder:
            program_file, weights_file = Path(folder, f"piece{program.suffix}"), Path(folder, "piece.pdiparams")
            program_file.write_bytes(program.serialise(operations, weights, piece.inputs, piece.outputs))
            with weights_file.open("wb") as file:
                file.writelines(self._records[name] for name in sorted({program.weights[each] for each in weights}))
            config = self._engine.new_config(str(program_file), str(weights_file))
            config.disable_glog_info()
            return inference.create_predictor(config)
