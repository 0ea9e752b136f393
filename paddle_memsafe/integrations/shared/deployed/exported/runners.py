"""Runs the pieces of a program, each in a predictor that is made when it is first needed."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import numpy as np

from .....guards.bands.rows import Disposable
from .....shortages import shortage_of
from ...dense_tensors import dense_tensor_class
from ..protocols import NativePredictor
from .pieces import Piece
from .program import Program, UnsupportedProgram
from .roles import Role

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
        self._predictors: dict[tuple[Piece, _Paddings], _PiecePredictor] = {}

    def run(self, piece: Piece, inputs: Sequence[np.ndarray], paddings: _Paddings = None) -> list[np.ndarray]:
        """`paddings` replace those of the piece's head."""
        if (piece, paddings) not in self._predictors:
            self._predictors[piece, paddings] = self._create(piece, paddings)
        return self._predictors[piece, paddings].run(inputs)

    def run_once(self, piece: Piece, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For a piece that is not known. What it may keep is not known either, so its predictor is not kept."""
        return self._create(piece, None).run(inputs)

    def close(self) -> None:
        self._predictors.clear()

    def _create(self, piece: Piece, paddings: _Paddings) -> _PiecePredictor:
        try:
            return self._write_and_load(piece, paddings)
        except (OSError, RuntimeError, ValueError) as error:
            if shortage_of(error):
                raise
            raise UnsupportedProgram(f"its {piece.operations[0].kind} could not be loaded alone: {error}") from error

    def _write_and_load(self, piece: Piece, paddings: _Paddings) -> _PiecePredictor:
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
            if program.suffix == ".pdmodel" and hasattr(config, "enable_new_ir"):
                config.enable_new_ir(False)  # the new executor starts a thread for each predictor
                config.enable_new_executor(False)
            if program.suffix == ".pdmodel":
                config.enable_memory_optim()
            native = inference.create_predictor(config)
            return _PiecePredictor(native, piece, program.suffix == ".json", self._engine.is_on_cpu)


class _PiecePredictor:
    """Holds no tensor between its runs, apart from the weights."""

    def __init__(self, native: NativePredictor, piece: Piece, has_new_executor: bool, is_on_cpu: bool) -> None:
        self._native, self._is_on_cpu = native, is_on_cpu
        self._only_reads = len(piece.operations) == 1 and (
            piece.role is Role.GLOBAL_POOL or piece.operations[0].kind == "grid_sample"
        )
        """Any other piece may compute in its input's memory."""
        self._inputs = [native.get_input_handle(name) for name in piece.inputs]
        self._outputs = [native.get_output_handle(name) for name in native.get_output_names()]
        # The new executor keeps its inputs and outputs until they are replaced.
        self._blanks = [
            (handle, _tensor_over(np.zeros(1, np.float32)))
            for handle in self._inputs + self._outputs
            if has_new_executor
        ]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            for handle, values in zip(self._inputs, inputs):
                contiguous = np.require(values, requirements="C")
                if self._is_on_cpu and (self._only_reads or isinstance(values, Disposable)):
                    handle.share_external_data(_tensor_over(contiguous))
                else:
                    handle.copy_from_cpu(contiguous)
            self._native.run()
            return [handle.copy_to_cpu() for handle in self._outputs]
        finally:
            self._native.clear_intermediate_tensor()
            for handle, blank in self._blanks:
                handle.share_external_data(blank)


def _tensor_over(values: np.ndarray) -> Any:
    """A tensor in the array's own memory."""
    from paddle.framework import core

    tensor = dense_tensor_class()()
    tensor.set(values, core.CPUPlace(), True)
    return tensor
