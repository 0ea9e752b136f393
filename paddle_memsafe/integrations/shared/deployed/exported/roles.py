"""Says which operations of a program are known, and looks each up in the band engine's table.

An operation is known only if all of its attributes and constant inputs are understood. Any other runs on whole maps.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum, auto

import numpy as np

from .....guards.bands import operators
from .....guards.bands.operators import Operator, Reduction, Shape
from .program import Operation, Program

__all__ = [
    "ARITHMETIC",
    "CONVOLUTIONS",
    "ELEMENTWISE",
    "RESIZES",
    "TRANSPOSED",
    "Role",
    "constant_operations",
    "is_frozen",
    "operator_for",
    "paddings_of",
    "role_of",
]

CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
TRANSPOSED = ("conv2d_transpose", "depthwise_conv2d_transpose")
RESIZES = ("nearest_interp", "bilinear_interp", "bicubic_interp")
ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
# Any further input of these is a single number.
ELEMENTWISE = (
    *("abs", "assign", "clip", "elu", "exp", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "mish"),
    *("relu", "relu6", "rsqrt", "scale", "sigmoid", "silu", "softplus", "sqrt", "square", "swish", "tanh"),
)
_REPEATABLE = (*ARITHMETIC, *ELEMENTWISE, "assign_value", "cast", "full", "full_int_array", "reshape", "unsqueeze")


class Role(Enum):
    POINTWISE = auto()
    LOCAL = auto()
    """It reads nearby rows of one map."""
    GLOBAL_POOL = auto()
    UNKNOWN = auto()


def constant_operations(program: Program) -> dict[str, Operation]:
    """The makers of those variables that depend on weights alone, and are the same each time."""
    makers: dict[str, Operation] = {}
    for operation in program.operations:
        if operation.kind in _REPEATABLE and all(
            each in makers or each in program.weights for each in operation.inputs
        ):
            makers.update(dict.fromkeys(operation.outputs, operation))
    return makers


def role_of(operation: Operation, program: Program, constants: Collection[str]) -> Role:
    kind, attributes, inputs = operation.kind, operation.attributes, operation.inputs
    maps = [name for name in inputs if name not in constants]
    if not maps or attributes.get("data_format", "NCHW") not in ("NCHW", "AnyLayout"):
        return Role.UNKNOWN
    variables = [program.variables.get(name) for name in [*maps, *operation.outputs[:1]]]
    if not all(variable and variable.is_float32 and len(variable.shape) == 4 for variable in variables):
        return Role.UNKNOWN
    if kind in ARITHMETIC:
        shapes = [program.variables[name].shape for name in inputs if name in constants]
        is_known = all(_is_same_for_each_pixel(shape, attributes.get("axis", -1)) for shape in shapes)
        return Role.POINTWISE if is_known else Role.UNKNOWN
    if kind == "concat":
        return Role.POINTWISE if attributes.get("axis") in (1, -3) and maps == list(inputs) else Role.UNKNOWN
    if maps != [inputs[0]]:
        return Role.UNKNOWN
    if kind in ELEMENTWISE:
        return Role.POINTWISE
    if kind == "batch_norm":
        return Role.POINTWISE if is_frozen(operation) else Role.UNKNOWN
    if kind in (*CONVOLUTIONS, *TRANSPOSED) and len(inputs) == 2 and min(program.variables[inputs[1]].shape) > 0:
        return _role_of_convolution(operation, program.variables[inputs[1]].shape)
    if kind == "pool2d" and len(inputs) == 1:
        return _role_of_pool(operation)
    if kind in RESIZES and len(inputs) == 1:
        scales = attributes.get("scale") or ()
        is_by_scale = max(attributes.get("out_h", -1), attributes.get("out_w", -1)) <= 0 and len(scales) == 2
        return Role.LOCAL if is_by_scale and all(scale >= 1 and scale % 1 == 0 for scale in scales) else Role.UNKNOWN
    return Role.UNKNOWN


def is_frozen(batch_norm: Operation) -> bool:
    """Whether it uses stored statistics, and not its input's."""
    attributes = batch_norm.attributes
    is_testing = attributes.get("is_test") and not attributes.get("trainable_statistics")
    return bool(is_testing or attributes.get("use_global_stats"))


def _is_same_for_each_pixel(shape: Sequence[int], axis: int) -> bool:
    """For a constant whose first dimension is lined up with that axis of a map, or its last with the last if -1."""
    before = 4 - len(shape) if axis == -1 else axis
    lined_up = [*[1] * before, *shape]
    return before >= 0 and len(lined_up) <= 4 and all(n == 1 or (i == 1 and n > 0) for i, n in enumerate(lined_up))


def _role_of_convolution(operation: Operation, weight: Sequence[int]) -> Role:
    attributes = operation.attributes
    algorithm = attributes.get("padding_algorithm", "EXPLICIT")
    if operation.kind in TRANSPOSED:
        return Role.LOCAL if algorithm == "EXPLICIT" and not attributes.get("output_size") else Role.UNKNOWN
    if algorithm == "SAME" and max(attributes["dilations"]) > 1:  # Paddle then ignores the dilation
        return Role.UNKNOWN
    is_one_pixel = max(*weight[2:], *attributes["strides"]) == 1 and not any(attributes["paddings"])
    return Role.POINTWISE if is_one_pixel else Role.LOCAL


def _role_of_pool(operation: Operation) -> Role:
    attributes = operation.attributes
    algorithm = attributes.get("padding_algorithm", "EXPLICIT")
    if attributes.get("pooling_type") not in ("avg", "max") or len(attributes.get("ksize", ())) != 2:
        return Role.UNKNOWN
    if attributes.get("global_pooling") or attributes.get("adaptive"):
        is_global = attributes.get("global_pooling") or attributes["ksize"] == [1, 1]
        return Role.GLOBAL_POOL if is_global else Role.UNKNOWN
    # With a stride, SAME would pad a band by another amount than it pads the whole map.
    return Role.UNKNOWN if algorithm == "SAME" and max(attributes["strides"]) > 1 else Role.LOCAL


def paddings_of(operation: Operation, program: Program, shape: Shape) -> list[tuple[int, int]]:
    """For a convolution or a pool, on a map of that shape."""
    attributes = operation.attributes
    kernel = attributes.get("ksize") or program.variables[operation.inputs[1]].shape[2:]
    algorithm = attributes.get("padding_algorithm", "EXPLICIT")
    return operators.padding_pairs(shape[2:], kernel, attributes["strides"], attributes["paddings"], algorithm)


def operator_for(operation: Operation, program: Program, shapes: Sequence[Shape], mean: Reduction) -> Operator | None:
    """For a known operation, whose maps have those shapes. None if it must run whole on those."""
    kind, attributes, shape = operation.kind, operation.attributes, shapes[0]
    if kind in (*CONVOLUTIONS, *TRANSPOSED):
        weight, pads = program.variables[operation.inputs[1]].shape, paddings_of(operation, program, shape)
        strides, dilations = attributes["strides"], attributes["dilations"]
        if kind in CONVOLUTIONS:
            return operators.convolution(shape, weight, strides, pads, dilations)
        extra = attributes.get("output_padding") or (0, 0)
        return operators.transposed_convolution(shape, weight, attributes["groups"], strides, pads, dilations, extra)
    if kind == "pool2d":
        if attributes.get("global_pooling") or attributes.get("adaptive"):
            return operators.global_reduction(shape, mean if attributes["pooling_type"] == "avg" else Reduction.MAX)
        pads = paddings_of(operation, program, shape)
        return operators.pooling(shape, attributes["ksize"], attributes["strides"], pads, attributes["ceil_mode"])
    if kind in RESIZES:
        size = [int(length * scale) for length, scale in zip(shape[2:], attributes["scale"])]
        return operators.resizing(shape, size, attributes["scale"], kind.split("_")[0], attributes["align_corners"])
    if kind == "concat":
        return operators.pointwise((shape[0], sum(each[1] for each in shapes), shape[2], shape[3]))
    batch, channels, height, width = np.broadcast_shapes(*shapes)
    channels = max(channels, program.variables[operation.outputs[0]].shape[1])  # a constant may have more
    return operators.pointwise((batch, channels, height, width))
