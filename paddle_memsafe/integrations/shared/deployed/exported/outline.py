"""What a guard asks about an exported model before it runs. The answers are kept, and the program, which is large, is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from .batches import keeps_samples_apart
from .footprint import Shape, estimated_peak
from .program import Program

__all__ = ["Outline"]


class Outline:
    """`read` gives the program, or None if it cannot be read. Inputs are in the order of their names."""

    def __init__(self, read: Callable[[], Program | None]) -> None:
        self._read = read

    @cached_property
    def takes_any_size(self) -> bool:
        """Whether it can be measured on blank images: its one input is an image, and no loop depends on what that shows."""
        program = self._read()
        if program is None or program.has_control_flow or len(program.inputs) != 1:
            return False
        image = program.variables.get(program.inputs[0])
        return image is not None and image.is_float32 and image.shape[2:] == (-1, -1)

    @cached_property
    def keeps_samples_apart(self) -> bool:
        program = self._read()
        return program is not None and keeps_samples_apart(program)

    def estimated_peak(self, shapes: Sequence[Shape]) -> int | None:
        program = self._read()
        try:
            return estimated_peak(program, shapes) if program else None
        except (ArithmeticError, LookupError, TypeError, ValueError):  # an operation in a form that is not known
            return None
