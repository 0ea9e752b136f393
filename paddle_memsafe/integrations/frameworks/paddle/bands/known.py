"""Reads the arguments of a call of one of Paddle's operators, and finds its row in the table of known operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .....guards.bands import operators
from .....guards.bands.graph import HEIGHT
from .....guards.bands.operators import Operator, Reduction, Shape

__all__ = ["REDUCTIONS", "Spatial", "bytes_before_it_runs", "is_pointwise", "reduced_axes", "spatial_operator"]

_Args = Sequence[Any]
_ELEMENTWISE = {
    *("abs", "celu", "clip", "cos", "elu", "erf", "exp", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "log", "log1p", "logsigmoid", "mish", "pow", "reciprocal", "relu", "relu6", "rsqrt", "scale"),
    *("selu", "sigmoid", "silu", "sin", "softplus", "softshrink", "softsign", "sqrt", "square", "swish", "tanh"),
    *("add", "add_n", "divide", "maximum", "minimum", "multiply", "subtract", "assign", "cast"),
    *(f"legacy.{name}" for name in ("hard_sigmoid", "hard_swish", "leaky_relu", "relu", "relu6", "sigmoid", "swish")),
    *(f"Tensor.__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")),
    *("Tensor.__pow__", "Tensor.clone"),
}
REDUCTIONS = {"mean": Reduction.MEAN, "sum": Reduction.SUM, "max": Reduction.MAX, "min": Reduction.MIN}


class Spatial(NamedTuple):
    """An operator that reads more than one pixel. Its first argument is the map."""

    operator: Operator
    for_band: Callable[[int, Any], _Args] | None = None
    """Gives its arguments for a band along an axis, if they differ from those for the whole map."""


def is_pointwise(name: str, args: _Args, kwargs: dict[str, Any]) -> bool:
    """Whether each pixel of the output depends on that pixel of the arguments alone."""
    import paddle

    if name in REDUCTIONS:
        return reduced_axes(name, args, kwargs) == ({1}, True)
    if name == "argmax":
        given = dict(zip(("x", "axis", "keepdim", "flatten", "dtype"), args), **kwargs)
        is_plain = isinstance(given.get("axis"), int) and given.keys() <= {"x", "axis", "keepdim", "flatten", "dtype"}
        return is_plain and given["axis"] in (1, -3) and given.get("keepdim") is True and not given.get("flatten")
    if kwargs:
        return False
    if name in _ELEMENTWISE:
        # A tensor of fewer than four dimensions lines up with the width, then the height.
        tensors = [each for value in args for each in (value if isinstance(value, list) else [value])]
        shapes = [each.shape for each in tensors if isinstance(each, paddle.Tensor)]
        return all(len(shape) == 4 or (len(shape) < 4 and set(shape[-2:]) <= {1}) for shape in shapes)
    if name in ("batch_norm", "sync_batch_norm_") and len(args) == 11:
        is_test, _, _, layout, uses_running_statistics, trains_statistics = args[5:]
        return layout == "NCHW" and bool(uses_running_statistics or (is_test and not trains_statistics))
    if name in ("concat", "softmax", "log_softmax"):
        return isinstance(args[1], int) and args[1] in (1, -3)
    if name == "dropout":
        return len(args) == 7 and args[3] is True  # which is `is_test`
    return name == "prelu" and args[2] == "NCHW" and args[3] in ("all", "channel")


def reduced_axes(name: str, args: _Args, kwargs: dict[str, Any]) -> tuple[set[int], bool] | None:
    """The axes of a reduction of a map, and whether it keeps them. None if it takes any other option."""
    values = dict(zip(("x", "axis", "dtype", "keepdim") if name == "sum" else ("x", "axis", "keepdim"), args), **kwargs)
    axis = values.get("axis")
    axes = [axis] if isinstance(axis, int) else [] if axis is None else axis
    is_plain = isinstance(axes, (list, tuple)) and all(isinstance(each, int) for each in axes)
    if not args or not is_plain or values.keys() - {"x", "axis", "dtype", "keepdim"} or values.get("dtype") is not None:
        return None
    return {each % 4 for each in axes or range(4)}, bool(values.get("keepdim"))


def spatial_operator(name: str, args: _Args, kwargs: dict[str, Any]) -> Spatial | None:
    """None if the table does not know the operator, or some of its arguments."""
    if name == "functional.pad":
        return _pad(*args, **kwargs)
    reader, count = _READERS.get(name, (None, 0))
    return reader(name, args) if reader and len(args) == count and not kwargs else None


def bytes_before_it_runs(name: str, args: _Args) -> int:
    """What an operator that runs whole will take, for the few that can take many times the size of their inputs."""
    shapes = [list(getattr(value, "shape", ())) for value in args[:3]]
    if name in ("matmul", "bmm", "Tensor.__matmul__") and len(args) > 1 and min(map(len, shapes[:2])) >= 2:
        first, second = shapes[:2]
        flips_first, flips_second = (*args[2:4], False, False)[:2]
        count = max(math.prod(first[:-2]), math.prod(second[:-2]))
        return int(
            count * first[-1 if flips_first else -2] * second[-2 if flips_second else -1] * args[0].element_size()
        )
    if name == "deformable_conv":  # which unfolds its input on any device
        x, offsets, weight = shapes
        return int(math.prod([*x[:2], *weight[2:], *offsets[2:]]) * args[0].element_size())
    return 0


def _shape(tensor: Any) -> Shape:
    batch, channels, height, width = tensor.shape
    return batch, channels, height, width


def _are_numbers(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and all(isinstance(value, int) for value in values)


def _convolution(name: str, args: _Args) -> Spatial | None:
    x, weight, strides, paddings, algorithm, *rest, layout = args
    dilations = rest[0] if name == "conv2d" else rest[1]
    if layout != "NCHW" or not _are_numbers([*strides, *paddings, *dilations]):
        return None
    if algorithm == "SAME" and max(dilations) > 1:  # which Paddle then ignores
        return None
    pads = operators.padding_pairs(x.shape[2:], weight.shape[2:], strides, paddings, algorithm)

    def for_band(axis: int, band: Any) -> _Args:
        (top, bottom), (left, right) = ((0, 0), pads[1]) if axis == HEIGHT else (pads[0], (0, 0))
        sides = [top, left] if (top, left) == (bottom, right) else [top, bottom, left, right]
        return band, weight, strides, sides, "EXPLICIT", *rest, layout

    return Spatial(operators.convolution(_shape(x), weight.shape, strides, pads, dilations), for_band)


def _transposed_convolution(name: str, args: _Args) -> Spatial | None:
    x, weight, strides, paddings, extra, size, algorithm, groups, dilations, layout = args
    if layout != "NCHW" or algorithm == "SAME" or not _are_numbers(size) or size:
        return None
    pads = operators.padding_pairs(x.shape[2:], weight.shape[2:], strides, paddings, algorithm)
    shape = _shape(x)
    return Spatial(
        operators.transposed_convolution(shape, weight.shape, groups, strides, pads, dilations, extra or [0, 0])
    )


@functools.cache
def _pools_only_on_cpu() -> bool:
    """Paddle runs an operator on the CPU if a plug-in device has no kernel for it."""
    from paddle.framework import core

    return all("Place(cpu)" in kernel for kernel in core._get_all_register_op_kernels("phi")["pool2d"])


def _pooling(name: str, args: _Args) -> Spatial | None:
    x, kernel, strides, paddings, ceil_mode, _, layout, kind, is_global, is_adaptive, algorithm = args
    if layout != "NCHW" or kind not in ("avg", "max") or not _are_numbers(kernel):
        return None
    if is_global or (is_adaptive and list(kernel) == [1, 1]):
        is_on_cpu = x.place.is_cpu_place() or (x.place.is_custom_place() and _pools_only_on_cpu())
        mean = Reduction.MEAN_IN_ORDER if is_on_cpu else Reduction.MEAN
        return Spatial(operators.global_reduction(_shape(x), mean if kind == "avg" else Reduction.MAX))
    if is_adaptive or (algorithm == "SAME" and max(strides) > 1):  # whose windows depend on the size of the map
        return None
    pads = operators.padding_pairs(x.shape[2:], kernel, strides, paddings, algorithm)
    is_even = all(before == after for before, after in pads)
    operator = operators.pooling(_shape(x), kernel, strides, pads, ceil_mode) if is_even else None
    return Spatial(operator) if operator else None


def _resizing(name: str, args: _Args) -> Spatial | None:
    x, *as_tensors, layout, _, height, width, scales, method, align_corners, align_mode = args
    if layout != "NCHW" or any(each is not None for each in as_tensors) or (scales and max(height, width) > 0):
        return None
    if scales and not all(isinstance(scale, (int, float)) and (scale * 64) % 1 == 0 for scale in scales):
        return None  # Paddle finds the size in float32
    scales = list(scales) * (2 // len(scales)) if scales else None
    size = [int(length * scale) for length, scale in zip(x.shape[2:], scales)] if scales else [height, width]
    if not _are_numbers(size) or min(size) < 1:
        return None
    old = _shape(x)

    def for_band(axis: int, band: Any) -> _Args:
        new = [length * to // whole for length, to, whole in zip(band.shape[2:], size, old[2:])]
        return band, *as_tensors, layout, -1, *new, [], method, align_corners, align_mode

    return Spatial(operators.resizing(old, size, scales, method, align_corners), None if scales else for_band)


def _pad(
    x: Any,
    pad: Any = None,
    mode: str = "constant",
    value: Any = 0,
    data_format: str | None = None,
    *more: Any,
    **other: Any,
) -> Spatial | None:
    """`paddle.nn.functional.pad`. Its own operators work on five dimensions, which the table does not know."""
    if more or other.keys() - {"name"} or data_format not in (None, "NCHW") or not isinstance(value, (int, float)):
        return None
    if not _are_numbers(pad) or len(pad) != 4:
        return None
    left, right, top, bottom = pad
    return Spatial(operators.padding(_shape(x), [(top, bottom), (left, right)], mode))


_READERS: dict[str, tuple[Callable[[str, _Args], Spatial | None], int]] = {
    "conv2d": (_convolution, 8),
    "depthwise_conv2d": (_convolution, 8),
    "conv2d_transpose": (_transposed_convolution, 10),
    "depthwise_conv2d_transpose": (_transposed_convolution, 10),
    "pool2d": (_pooling, 11),
    "nearest_interp": (_resizing, 12),
    "bilinear_interp": (_resizing, 12),
    "bicubic_interp": (_resizing, 12),
}
"""With the number of arguments that each takes. A release that changes it gets whole maps, and not a misreading."""
