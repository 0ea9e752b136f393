"""Groups a program's operations into pieces. A piece is one operation, its *head*, and the pointwise ones after it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .....guards.bands.operators import Operator, Reduction, Shape
from .program import Operation, Program, UnsupportedProgram
from .roles import Role, constant_operations, operator_for, role_of

__all__ = ["Piece", "operator_of", "pieces_of"]

_CHANNEL_BLOCK = 16  # oneDNN pads a map's channels to a multiple of this
_BUFFERS = 3


@dataclass(eq=False)
class Piece:
    role: Role
    """That of its head."""
    operations: list[Operation]
    inputs: list[str]
    """Those that are not constants."""
    outputs: list[str]
    """A piece that is known has one."""
    constants: list[Operation]
    """They make its constant inputs from the weights."""


def pieces_of(program: Program) -> list[Piece]:
    """In an order in which they can run."""
    makers = constant_operations(program)
    constants = {*makers, *program.weights}
    operations = _needed(program, [each for each in program.operations if constants.isdisjoint(each.outputs)])
    readers = Counter([*program.outputs, *(name for operation in operations for name in set(operation.inputs))])
    if not constants.isdisjoint(program.outputs) or not set(readers).issubset(program.variables):
        raise UnsupportedProgram("it has a constant output, or a variable that is not a tensor")
    by_output: dict[str, Piece] = {}
    for operation in operations:
        inputs = [name for name in dict.fromkeys(operation.inputs) if name not in constants]
        outputs = [name for name in operation.outputs if name in readers]
        role = role_of(operation, program, constants) if outputs == [operation.outputs[0]] else Role.UNKNOWN
        piece = Piece(role, [], [], [], [])
        for name in inputs if role is Role.POINTWISE else ():
            if readers[name] == 1 and name in by_output and _can_join(by_output[name], operation, inputs, program):
                piece = by_output.pop(name)
                break
        piece.inputs += [name for name in inputs if name not in piece.inputs + piece.outputs]
        piece.outputs = outputs
        piece.operations.append(operation)
        piece.constants = list(dict.fromkeys([*piece.constants, *_constants_for(operation, makers)]))
        by_output[outputs[0]] = piece
    return list(by_output.values())


def _needed(program: Program, operations: Sequence[Operation]) -> list[Operation]:
    wanted, needed = set(program.outputs), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            needed.append(operation)
    return needed[::-1]


def _constants_for(operation: Operation, makers: Mapping[str, Operation]) -> list[Operation]:
    direct = [makers[name] for name in operation.inputs if name in makers]
    return [each for maker in direct for each in [*_constants_for(maker, makers), maker]]


def _can_join(piece: Piece, operation: Operation, inputs: Sequence[str], program: Program) -> bool:
    """Whether a pointwise operation, the only reader of a piece's output, should become the end of that piece."""
    if piece.role is not Role.POINTWISE:
        return piece.role is Role.LOCAL and len(inputs) == 1
    first, last, new = (
        program.variables[name].shape for name in (piece.inputs[0], *piece.outputs, operation.outputs[0])
    )
    if last[2:] == (1, 1) != new[2:]:  # it would be computed again for each band
        return False
    return last[1] >= min(first[1], new[1])  # a map with few channels stays apart, because it is cheap to keep


def operator_of(
    piece: Piece, program: Program, shapes: Sequence[Shape], mean: Reduction, uses_onednn: bool
) -> Operator | None:
    """For inputs of those shapes. None if the piece must run whole."""
    if piece.role is Role.UNKNOWN:
        return None
    known, steps = dict(zip(piece.inputs, shapes)), []
    for operation in piece.operations:
        step = operator_for(operation, program, [known[name] for name in operation.inputs if name in known], mean)
        if step is None or min(step.shape) < 1:
            return None
        known[operation.outputs[0]] = step.shape
        steps.append(step)
    head, shape = steps[0], steps[-1].shape
    pixels = shape[2] * shape[3]
    # The predictor has a copy of each input, another in its own layout, and a few buffers that its maps share.
    held = sum(map(math.prod, shapes)) + sum(map(_padded_size, shapes))
    held += min(len(steps), _BUFFERS) * max(_padded_size(step.shape) for step in steps)
    unfolded = 0 if uses_onednn else max(step.scratch for step in steps)
    work = sum(math.prod(step.shape) * step.work for step in steps) / math.prod(shape)
    return replace(head, shape=shape, scratch=unfolded + held / pixels, work=work)


def _padded_size(shape: Shape) -> int:
    return shape[0] * math.ceil(shape[1] / _CHANNEL_BLOCK) * _CHANNEL_BLOCK * shape[2] * shape[3]
