"""Estimates the memory of operations that have not been run, from the shapes that their program declares."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .program import Operation, Program
from .roles import CONVOLUTIONS, RESIZES, TRANSPOSED

__all__ = ["Shape", "estimated_peak", "output_shapes", "scratch_of"]

Shape = tuple[int, ...]
_VALUE = 4  # bytes
_MARGIN = 1.5  # an engine frees a variable later than it could, and changes layouts


def estimated_peak(program: Program, input_shapes: Sequence[Shape]) -> int:
    """The bytes of one call. What a loop or a branch holds is not seen."""
    shapes = {name: program.variables[name].shape for name in program.weights}
    last_reader = {name: operation for operation in program.operations for name in operation.inputs}
    shapes.update(zip(program.inputs, input_shapes))
    held = {name: _VALUE * math.prod(shapes[name]) for name in program.inputs}
    peak = 0
    for operation in program.operations:
        inputs = [shapes[name] for name in operation.inputs if name in shapes]
        outputs = output_shapes(operation, program, inputs)
        shapes.update(outputs)
        read = [name for name in outputs if name in last_reader or name in program.outputs]
        held.update({name: _VALUE * math.prod(outputs[name]) for name in read})
        peak = max(peak, sum(held.values()) + scratch_of(operation, inputs, list(outputs.values())))
        for name in operation.inputs:
            if last_reader[name] is operation and name not in (*program.inputs, *program.outputs):
                held.pop(name, None)
    return int(_MARGIN * peak)


def scratch_of(operation: Operation, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    """The bytes that a CPU's kernel takes beside its inputs and outputs, for the kinds in which that is much."""
    if len(inputs) < 2 or not outputs or len(inputs[0]) != 4 or len(outputs[0]) != 4:
        return 0
    if operation.kind == "conv2d":  # it unfolds one sample's input
        return _VALUE * math.prod(inputs[1][1:]) * math.prod(outputs[0][2:])
    if operation.kind == "grid_sample":  # twelve maps of coordinates and distances, and the four corners' values
        batch, channels, height, width = outputs[0]
        return _VALUE * batch * height * width * (12 + 4 * channels)
    return 0


def output_shapes(
    operation: Operation, program: Program, inputs: Sequence[Shape], size: Sequence[int] = ()
) -> dict[str, Shape]:
    """A length that is not declared is taken from the inputs. `size` is what a resize was given, if that is known."""
    shapes = {}
    for name in operation.outputs:
        if name in program.variables:
            declared = program.variables[name].shape
            likely = _likely_shape(operation, declared, inputs, size) if -1 in declared else declared
            shapes[name] = tuple(length if length >= 0 else other for length, other in zip(declared, likely))
    return shapes


def _likely_shape(operation: Operation, declared: Shape, inputs: Sequence[Shape], size: Sequence[int]) -> Shape:
    kind, attributes, rank = operation.kind, operation.attributes, len(declared)
    alike = [shape for shape in inputs if len(shape) == rank]
    first = inputs[0] if inputs and len(inputs[0]) == rank else ()
    if rank == 4 and first:
        if kind in (*CONVOLUTIONS, "pool2d"):
            return *first[:2], *(math.ceil(side / step) for side, step in zip(first[2:], attributes["strides"]))
        if kind in (*TRANSPOSED, *RESIZES):
            factors = attributes.get("strides") or attributes.get("scale") or (2, 2)
            scaled = [math.ceil(side * factor) for side, factor in zip(first[2:], [*factors] * 2)]
            return *first[:2], *(size if len(size) == 2 else scaled)
        if kind == "grid_sample" and len(alike) == 2:
            return *first[:2], *alike[1][1:3]
    if kind == "transpose" and first:
        return tuple(first[axis] for axis in attributes.get("perm") or attributes["axis"])
    if kind in ("matmul", "matmul_v2") and len(alike) == 2 and rank >= 2:
        is_left_turned, is_right_turned = (attributes.get(f"transpose_{x}", attributes.get(f"trans_{x}")) for x in "xy")
        rows, columns = first[-1 if is_left_turned else -2], alike[1][-2 if is_right_turned else -1]
        return *map(max, first[:-2], alike[1][:-2]), rows, columns
    if alike and kind not in ("reshape", "concat"):
        return tuple(map(max, zip(*alike)))
    return _holding(declared, (sum if kind in ("concat", "stack") else max)([0, *map(math.prod, inputs)]), inputs)


def _holding(declared: Shape, values: int, inputs: Sequence[Shape]) -> Shape:
    """A shape for so many values. Unknown lengths after the first axis share what the known ones leave."""
    unknown = [axis for axis, length in enumerate(declared) if length < 0]
    shape = [abs(length) for length in declared]
    if len(unknown) > 1 and unknown[0] == 0:
        shape[unknown.pop(0)] = inputs[0][0] if inputs and inputs[0] else 1
    each = math.ceil((max(1, values) / max(1, math.prod(shape))) ** (1 / len(unknown)))
    return tuple(each if axis in unknown else length for axis, length in enumerate(shape))
