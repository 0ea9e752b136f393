"""Proves from a program's operations that no sample of a batch affects another. Such a batch can run in parts.

Each variable is given a meaning, from the inputs on. An operation that has no rule here ends the proof.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Union

from .program import Operation, Program
from .roles import ARITHMETIC, CONVOLUTIONS, ELEMENTWISE, RESIZES, TRANSPOSED, is_frozen

__all__ = ["keeps_samples_apart"]


class _Tensor(Enum):
    SHARED = auto()
    """It depends neither on the samples nor on their number."""
    SAMPLES = auto()
    """Row `i` depends on sample `i` alone."""
    BLOCKS = auto()
    """Each sample has a block of rows in turn, and the blocks have one length."""
    DETECTIONS = auto()
    """The same, with blocks of any length."""
    NUMBERS = auto()
    """Row `i` holds the number `i`."""
    PLACES = auto()
    """Indices for `gather_nd`. Those in row `i` point into row `i`."""


class _Length(Enum):
    BATCH = auto()
    MULTIPLE = auto()
    """Of the batch size."""
    OTHER = auto()
    """It does not depend on the batch."""


_Item = Union[_Length, float]


@dataclass(frozen=True)
class _Sizes:
    """A short list of numbers, such as a shape, or one number."""

    items: tuple[_Item, ...]


class _NotProved(Exception):
    pass


_Meaning = Union[_Tensor, _Sizes]
_ROWS = (_Tensor.SAMPLES, _Tensor.BLOCKS)
_OF_THE_BATCH = (_Length.BATCH, _Length.MULTIPLE)
_RANDOM = ("bernoulli", "dropout", "exponential", "gaussian", "gumbel", "multinomial", "poisson", "rand", "uniform")
_COPIES = ("assign", "cast", "share_data")
# Their further inputs are weights or sizes.
_ROW_BY_ROW = (
    *(*CONVOLUTIONS, *TRANSPOSED, *RESIZES, *ELEMENTWISE, *_COPIES, "pool2d", "pad3d", "prelu", "pixel_shuffle"),
    *("group_norm", "instance_norm", "cos", "erf", "floor", "log", "logical_not", "pow", "sin", "full_like"),
)
_BROADCASTING = (
    *(*ARITHMETIC, "bitwise_and", "elementwise_pow", "equal", "floor_divide", "greater_equal", "greater_than"),
    *("less_equal", "less_than", "logical_and", "logical_or", "not_equal", "remainder", "where"),
)
# For each kind that works along some axes: the position of the input that names them, if no attribute does.
_ALONG_AXES = {
    **dict.fromkeys(("all", "any", "argmax", "argmin", "max", "mean", "min", "sum", "cumsum"), 1),
    **dict.fromkeys(("argsort", "flip", "log_softmax", "softmax", "topk", "slice", "strided_slice"), 1),
    **dict.fromkeys(("concat", "stack", "take_along_axis", "squeeze", "unsqueeze", "split_with_num"), 1),
    "split": 2,
}


def keeps_samples_apart(program: Program) -> bool:
    """Whether each output for a batch is the outputs for its parts, joined along the first axis."""
    declared = [program.variables.get(name) for name in program.inputs]
    if program.has_control_flow or not all(variable and variable.shape[:1] == (-1,) for variable in declared):
        return False
    if program.obstacle and program.suffix != ".json":  # only there does a changed variable get a new name
        return False
    proof = _Proof(program)
    try:
        for operation in program.operations:
            proof.follow(operation)
    except (_NotProved, ArithmeticError, LookupError, TypeError):  # or an operation has a form that is not known
        return False
    return all(proof.meanings.get(name) in (*_ROWS, _Tensor.DETECTIONS) for name in program.outputs)


def _require(condition: object) -> None:
    if not condition:
        raise _NotProved


def _is_shared(meaning: _Meaning) -> bool:
    if isinstance(meaning, _Sizes):
        return not any(item in _OF_THE_BATCH for item in meaning.items)
    return meaning is _Tensor.SHARED


def _rows_for(length: _Item) -> _Tensor:
    _require(length in _OF_THE_BATCH)
    return _Tensor.SAMPLES if length is _Length.BATCH else _Tensor.BLOCKS


class _Proof:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.meanings: dict[str, _Meaning] = dict.fromkeys(program.weights, _Tensor.SHARED)
        self.meanings.update(dict.fromkeys(program.inputs, _Tensor.SAMPLES))

    def follow(self, operation: Operation) -> None:
        kind, inputs = operation.kind, [self.meanings[name] for name in operation.inputs]
        is_switched_off = kind == "dropout" and operation.attributes.get("is_test")
        _require(is_switched_off or not any(word in kind for word in _RANDOM))
        if kind == "multiclass_nms3":  # its outputs are the boxes, their places in the whole batch, and their counts
            _require(len(inputs) == 2 and all(each in _ROWS for each in inputs) and self._program.suffix == ".json")
            self.meanings.update({operation.outputs[0]: _Tensor.DETECTIONS, operation.outputs[-1]: _Tensor.BLOCKS})
        elif sizes := self._sizes(operation, inputs):
            self.meanings[operation.outputs[0]] = sizes
        elif all(map(_is_shared, inputs)):
            self.meanings.update(dict.fromkeys(operation.outputs, _Tensor.SHARED))
        else:
            outputs = operation.outputs if kind in ("split", "split_with_num", "topk") else operation.outputs[:1]
            self.meanings.update(dict.fromkeys(outputs, self._tensor(operation, inputs)))

    def _sizes(self, operation: Operation, inputs: Sequence[_Meaning]) -> _Sizes | None:
        """The result, if it is a list of numbers that can be followed."""
        kind, attributes = operation.kind, operation.attributes
        if kind == "full_int_array":
            return _Sizes(tuple(attributes["value"]))
        if kind == "full" and not inputs and attributes.get("shape") in ([], [1]):
            return _Sizes((attributes["value"],))
        if kind in ("shape", "shape64") and inputs[0] in _ROWS:
            first = _Length.BATCH if inputs[0] is _Tensor.SAMPLES else _Length.MULTIPLE
            return _Sizes((first, *[_Length.OTHER] * (self._rank(operation.inputs[0]) - 1)))
        lists = [each.items for each in inputs if isinstance(each, _Sizes)]
        if lists and kind in ("stack", "concat") and self._rank(operation.outputs[0]) == 1:
            _require("axis" in attributes)
            return _Sizes(tuple(item for name in operation.inputs for item in self._items(name)))
        if not lists or len(lists) < len(inputs):
            return None
        if kind in (*_COPIES, "reshape", "unsqueeze", "squeeze") and self._rank(operation.outputs[0]) <= 1:
            is_kept = kind != "cast" or all(isinstance(item, _Length) for item in lists[0])
            return _Sizes(lists[0]) if is_kept else None
        if kind == "slice" and len(lists) == 3:
            bounds = [int(item) for item in (*lists[1], *lists[2]) if not isinstance(item, _Length)]
            return _Sizes(lists[0][bounds[0] : bounds[1]]) if len(bounds) == 2 else None
        if kind in ("multiply", "scale") and not attributes.get("bias") and list(map(len, lists)) == [1, 1]:
            factors = [items[0] for items in lists if items[0] not in _OF_THE_BATCH]
            if len(factors) == 1 and (isinstance(factors[0], _Length) or factors[0] % 1 == 0):
                return _Sizes((_Length.MULTIPLE,))
        return None

    def _tensor(self, operation: Operation, inputs: Sequence[_Meaning]) -> _Tensor:
        kind, attributes, first = operation.kind, operation.attributes, inputs[0]
        if kind in ("reshape", "tile", "expand"):
            return self._with_new_shape(operation, first)
        if kind == "arange":
            _require(inputs == [_Sizes((0,)), _Sizes((_Length.BATCH,)), _Sizes((1,))])
            return _Tensor.NUMBERS
        if kind == "stack" and inputs[:2] == [_Tensor.NUMBERS, _Tensor.SAMPLES] and len(inputs) == 2:
            _require(attributes["axis"] in (-1, self._rank(operation.inputs[0])))
            return _Tensor.PLACES
        if kind == "gather_nd":
            _require(inputs == [_Tensor.SAMPLES, _Tensor.PLACES])
            return _Tensor.SAMPLES
        if kind in _BROADCASTING or kind == "matmul":
            return self._broadcast(operation, inputs)
        if kind in ("concat", "stack", "take_along_axis", "grid_sample"):
            _require(all(each in _ROWS for each in inputs))
        else:
            _require(all(map(_is_shared, inputs[1:])))
        if isinstance(first, _Sizes):
            raise _NotProved
        _require(first in _ROWS or kind in _COPIES or (kind == "unsqueeze" and first is _Tensor.NUMBERS))
        if kind in _ALONG_AXES:
            self._require_other_axes(operation)
        elif kind == "flatten":
            return first if attributes["start_axis"] % self._rank(operation.inputs[0]) else _Tensor.BLOCKS
        elif kind == "transpose":
            _require(attributes["perm"][0] == 0)
        elif kind == "layer_norm":
            _require(attributes["begin_norm_axis"] > 0)
        elif kind == "batch_norm":
            _require(is_frozen(operation))
        else:
            _require(kind in (*_ROW_BY_ROW, "grid_sample", "dropout"))
        return first

    def _with_new_shape(self, operation: Operation, source: _Meaning) -> _Tensor:
        kind, rank = operation.kind, self._rank(operation.inputs[0])
        _require(len(operation.inputs) <= 2)
        is_given = len(operation.inputs) == 2
        first, *others = (self._items(operation.inputs[1]) if is_given else operation.attributes["shape"]) or [1]
        _require(not any(length in _OF_THE_BATCH for length in others))
        if kind == "reshape":  # which keeps the order of the values
            _require(source in _ROWS)
            if first in (0, -1):
                old, new = (self._shape(names[0])[1:] for names in (operation.inputs, operation.outputs))
                keeps_rows = first == 0 or (-1 not in old + new and math.prod(old) == math.prod(new))
                return _Tensor.SAMPLES if keeps_rows and source is _Tensor.SAMPLES else _Tensor.BLOCKS
            return _rows_for(first)
        if _is_shared(source):  # each sample gets a copy
            is_one_row = rank <= len(others) or self._shape(operation.inputs[0])[:1] == (1,)
            _require(rank <= 1 + len(others) and (is_one_row or kind == "tile"))
            _require(first in _OF_THE_BATCH)
            return _rows_for(first) if is_one_row else _Tensor.BLOCKS
        if not isinstance(source, _Tensor) or source not in (*_ROWS, _Tensor.NUMBERS):
            raise _NotProved
        _require(rank == 1 + len(others) and first in ((1,) if kind == "tile" else (-1, *_OF_THE_BATCH)))
        return source

    def _broadcast(self, operation: Operation, inputs: Sequence[_Meaning]) -> _Tensor:
        attributes, rank = operation.attributes, self._rank(operation.outputs[0])
        _require(attributes.get("axis") != 0)
        if operation.kind == "matmul":
            ranks = [self._rank(name) for name in operation.inputs]
            _require(ranks[0] >= 2)
            if rank <= 2 or ranks[1] == 1:  # the rows are then one side of the product
                is_turned = attributes.get("transpose_x") or attributes.get("transpose_X")
                _require(inputs[0] in _ROWS and _is_shared(inputs[1]) and ranks[1] <= 2 and not is_turned)
                return _Tensor.SAMPLES if inputs[0] is _Tensor.SAMPLES else _Tensor.BLOCKS
        for name, meaning in zip(operation.inputs, inputs):
            if _is_shared(meaning):
                _require(self._rank(name) < rank or self._shape(name)[:1] == (1,))
            else:
                _require(meaning in _ROWS and self._rank(name) == rank)
        return _Tensor.SAMPLES if _Tensor.SAMPLES in inputs else _Tensor.BLOCKS

    def _require_other_axes(self, operation: Operation) -> None:
        """It must name its axes, and the first must not be one of them."""
        attributes, position = operation.attributes, _ALONG_AXES[operation.kind]
        axes = attributes.get("axis", attributes.get("axes"))
        if axes is None:
            _require(len(operation.inputs) > position)
            axes = self._items(operation.inputs[position])
        axes = list(axes) if isinstance(axes, (list, tuple)) else [axes]
        rank = self._rank((operation.outputs if operation.kind in ("stack", "unsqueeze") else operation.inputs)[0])
        _require(axes and not attributes.get("flatten") and not attributes.get("reduce_all"))
        _require(all(not isinstance(axis, _Length) and axis % rank for axis in axes))

    def _items(self, name: str) -> tuple[_Item, ...]:
        meaning = self.meanings[name]
        if isinstance(meaning, _Sizes):
            return meaning.items
        shape = self._shape(name)
        _require(meaning is _Tensor.SHARED and len(shape) <= 1 and -1 not in shape)
        return (_Length.OTHER,) * (shape[0] if shape else 1)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._program.variables[name].shape

    def _rank(self, name: str) -> int:
        return len(self._shape(name))
