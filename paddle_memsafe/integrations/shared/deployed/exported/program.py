"""An exported program, in the same terms for both of Paddle's formats."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

__all__ = ["Operation", "Program", "UnsupportedProgram", "Variable"]


class UnsupportedProgram(Exception):
    """The program cannot be cut into pieces. The message says why."""


@dataclass(frozen=True)
class Variable:
    shape: tuple[int, ...]
    """As declared. -1 is a length that depends on the input."""
    is_float32: bool


@dataclass(frozen=True, eq=False)
class Operation:
    kind: str
    """Its name in the `.json` format."""
    inputs: Sequence[str]
    """A convolution's are its map and then its weight."""
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    entries: Sequence[Any]
    """What stands for it in the file."""


class Program(Protocol):
    suffix: str
    operations: list[Operation]
    """In order. Each variable is written once."""
    variables: dict[str, Variable]
    inputs: list[str]
    """In the order of the names that a predictor gives them."""
    outputs: list[str]
    has_control_flow: bool
    """What is inside a loop or a branch is not among the `operations`."""
    obstacle: str | None
    """Another reason why it cannot be cut into pieces."""
    weights: dict[str, str]
    """For each variable that is a weight, its name in the file of weights."""

    def with_paddings(self, operation: Operation, paddings: list[int]) -> Operation: ...

    def serialise(
        self, operations: Sequence[Operation], weights: Iterable[str], inputs: Sequence[str], outputs: Sequence[str]
    ) -> bytes:
        """A program of just these operations. Its inputs and outputs have the names given."""
