"""An exported model, whose files are read when an input first needs bands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from .....guards.bands import BandsDoNotFit
from .....log import warn_once
from .calls import Call
from .overhead import ALL_KERNELS, Overhead, few_compiled_kernels
from .pdmodel import PdmodelProgram
from .pieces import Piece, pieces_of
from .pir import PirProgram
from .program import Program, UnsupportedProgram
from .roles import Role
from .runners import Engine, Runners
from .weights import weight_records

__all__ = ["ExportedModel"]

_HOLES = 1.1  # bands of changing sizes leave holes in the heap


@dataclass(frozen=True)
class _Loaded:
    program: Program
    pieces: list[Piece]
    runners: Runners
    overhead: Overhead


class ExportedModel:
    """One thread at a time may call `run`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stamps = _stamps(engine)
        self._loaded: _Loaded | None = None

    def run(self, inputs: Sequence[np.ndarray], room: int, free_in_process: int | None = None) -> list[np.ndarray]:
        """The model's outputs, using at most `room` bytes beside `inputs`, which are in the order of their names. Raises BandsDoNotFit.

        `free_in_process` is what is left under a limit on this process alone, such as an rlimit.
        """
        try:
            self._loaded = self._loaded or self._load()
            return self._run(self._loaded, inputs, room, free_in_process)
        except UnsupportedProgram as reason:
            warn_once(f"{self._engine.program} cannot run in bands, because {reason}")
            raise BandsDoNotFit from None

    def _run(
        self, loaded: _Loaded, inputs: Sequence[np.ndarray], room: int, free_in_process: int | None
    ) -> list[np.ndarray]:
        overhead = loaded.overhead
        set_aside = overhead.resident
        with ExitStack() as stack:
            if free_in_process is not None:
                if self._engine.is_on_cpu:
                    set_aside += max(0, room + overhead.reserved - free_in_process)
                if overhead.uses_onednn and free_in_process < room + overhead.resident + ALL_KERNELS:
                    stack.enter_context(few_compiled_kernels())
                if overhead.has_new_executor:
                    stack.callback(loaded.runners.close)  # the recogniser may need what their threads reserve
            for_maps = max(0, int((room - set_aside) / _HOLES))
            try:
                is_on_cpu, uses_onednn = self._engine.is_on_cpu, overhead.uses_onednn
                return Call(loaded.program, loaded.pieces, loaded.runners, is_on_cpu, uses_onednn, for_maps).run(inputs)
            except BandsDoNotFit as error:
                raise BandsDoNotFit(error.needed and math.ceil(error.needed * _HOLES) + 1 + set_aside) from None

    def read_program(self) -> Program | None:
        try:
            return self._read_program()
        except UnsupportedProgram:
            return None

    def _read_program(self) -> Program:
        path = self._engine.program
        if self._stamps is None or _stamps(self._engine) != self._stamps:
            raise UnsupportedProgram("its files have been changed or removed since it was loaded")
        try:
            return PirProgram(path.read_bytes()) if path.suffix == ".json" else PdmodelProgram(path.read_bytes())
        except (AttributeError, LookupError, OSError, StopIteration, TypeError, ValueError) as error:
            raise UnsupportedProgram(f"its program could not be read ({error!r})") from error

    def _load(self) -> _Loaded:
        engine, program = self._engine, self._read_program()
        is_json, weights = program.suffix == ".json", engine.weights
        if program.has_control_flow:
            raise UnsupportedProgram("it has a loop or a branch")
        if program.obstacle or not program.weights:
            raise UnsupportedProgram(program.obstacle or "it has no weights")
        pieces, records = pieces_of(program), weight_records(weights.read_bytes(), program.weights.values())
        uses_onednn = engine.is_on_cpu and engine.new_config(str(engine.program), str(weights)).mkldnn_enabled()
        kept = 1 + sum(piece.role is not Role.UNKNOWN for piece in pieces)  # the others' predictors exist one at a time
        overhead = Overhead(kept, weights.stat().st_size, uses_onednn, has_new_executor=is_json)
        return _Loaded(program, pieces, Runners(engine, program, records), overhead)


def _stamps(engine: Engine) -> list[tuple[int, int]] | None:
    try:
        return [(status.st_size, status.st_mtime_ns) for status in (engine.program.stat(), engine.weights.stat())]
    except OSError:
        return None
