"""Reads and writes `.pdmodel`, the protobuf format of Paddle 2."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from .program import Operation, Variable

__all__ = ["PdmodelProgram"]

_KINDS = {
    "bicubic_interp_v2": "bicubic_interp",
    "bilinear_interp_v2": "bilinear_interp",
    "nearest_interp_v2": "nearest_interp",
    # These three have the newer operators' names, and other attributes.
    "bicubic_interp": "bicubic_interp_v1",
    "bilinear_interp": "bilinear_interp_v1",
    "nearest_interp": "nearest_interp_v1",
    "elementwise_add": "add",
    "elementwise_div": "divide",
    "elementwise_max": "maximum",
    "elementwise_min": "minimum",
    "elementwise_mul": "multiply",
    "elementwise_sub": "subtract",
    "fill_constant": "full",
    "hard_sigmoid": "hardsigmoid",
    "hard_swish": "hardswish",
    "reshape2": "reshape",
    "unsqueeze2": "unsqueeze",
}
_FIRST_SLOTS = {"X": 0, "Input": 0, "Y": 1, "Filter": 1, "Out": 0, "Output": 0}
_RUNNING_STATISTICS = ("MeanOut", "VarianceOut")  # batch norm names them as outputs even if it leaves them as they are
_LISTS = ("INTS", "FLOATS", "STRINGS", "BOOLEANS", "LONGS", "FLOAT64S")
_FIELDS = {"INT": "i", "FLOAT": "f", "STRING": "s", "BOOLEAN": "b", "LONG": "l", "BOOLEANS": "bools"}


class PdmodelProgram:
    suffix = ".pdmodel"

    def __init__(self, content: bytes) -> None:
        from paddle.base.proto import framework_pb2

        self._proto = framework_pb2
        self._description = framework_pb2.ProgramDesc.FromString(content)
        self.has_control_flow = len(self._description.blocks) != 1
        self.obstacle: str | None = None
        block = self._description.blocks[0]
        self._declared = {variable.name: variable for variable in block.vars}
        tensors = {name: tensor for name, variable in self._declared.items() if (tensor := _tensor_of(variable))}
        float32 = framework_pb2.VarType.FP32
        self.variables = {name: Variable(tuple(each.dims), each.data_type == float32) for name, each in tensors.items()}
        self.weights = {name: name for name in tensors if self._declared[name].persistable}
        operations = [self._read(entry) for entry in block.ops]
        by_column = sorted(operations, key=lambda operation: operation.attributes.get("col", 0))
        self.inputs = sorted(operation.outputs[0] for operation in operations if operation.kind == "feed")
        self.outputs = [operation.inputs[0] for operation in by_column if operation.kind == "fetch"]
        self.operations = [operation for operation in operations if operation.kind not in ("feed", "fetch")]
        written = [*self.weights, *self.inputs, *(name for each in self.operations for name in each.outputs)]
        if len(set(written)) < len(written):
            self.obstacle = "it changes a variable in place"

    def _read(self, entry: Any) -> Operation:
        attributes = {}
        for attribute in entry.attrs:
            kind = self._proto.AttrType.Name(attribute.type)
            if kind in ("VAR", "VARS"):
                self.obstacle = f"an attribute of its {entry.type} is a variable"
            value = getattr(attribute, _FIELDS.get(kind, kind.lower()), None)
            attributes[attribute.name] = list(value or ()) if kind in _LISTS else value
        if "data_layout" in attributes:
            attributes["data_format"] = attributes["data_layout"]
        outputs = [slot for slot in entry.outputs if slot.parameter not in _RUNNING_STATISTICS]
        return Operation(_KINDS.get(entry.type, entry.type), _names(entry.inputs), _names(outputs), attributes, [entry])

    def with_paddings(self, operation: Operation, paddings: list[int]) -> Operation:
        entry = copy.deepcopy(operation.entries[0])
        for attribute in entry.attrs:
            if attribute.name == "paddings":
                attribute.ints[:] = paddings
            elif attribute.name == "padding_algorithm":
                attribute.s = "EXPLICIT"
        return replace(operation, entries=[entry])

    def serialise(
        self, operations: Sequence[Operation], weights: Iterable[str], inputs: Sequence[str], outputs: Sequence[str]
    ) -> bytes:
        description = self._proto.ProgramDesc()
        for field, value in self._description.ListFields():
            if field.name in ("version", "op_version_map"):
                getattr(description, field.name).CopyFrom(value)
        block = description.blocks.add(idx=0, parent_idx=-1)
        for column, name in enumerate(inputs):
            self._add_transfer(block, "feed", "feed", name, column)
        block.ops.extend(operation.entries[0] for operation in operations)
        for column, name in enumerate(outputs):
            self._add_transfer(block, "fetch", name, "fetch", column)
        used = {name for entry in block.ops for name in _names([*entry.inputs, *entry.outputs])}.union(weights)
        block.vars.extend(self._declared[name] for name in sorted(used - {"feed", "fetch"}))
        for name, kind in {"feed": "FEED_MINIBATCH", "fetch": "FETCH_LIST"}.items():
            block.vars.add(name=name, persistable=True).type.type = getattr(self._proto.VarType, kind)
        for variable in block.vars:
            if variable.name in inputs and len(dims := _tensor_of(variable).dims) == 4:
                dims[2:] = [-1, -1]  # a band is smaller than a size that was fixed at the export
        return bytes(description.SerializeToString())

    def _add_transfer(self, block: Any, kind: str, source: str, target: str, column: int) -> None:
        entry = block.ops.add(type=kind)
        entry.inputs.add(parameter="X", arguments=[source])
        entry.outputs.add(parameter="Out", arguments=[target])
        entry.attrs.add(name="col", type=self._proto.INT, i=column)


def _tensor_of(variable: Any) -> Any:
    """None if it is not a plain tensor. Paddle 3 renamed the field."""
    fields = {field.name: value for field, value in variable.type.ListFields()}
    return getattr(fields.get("dense_tensor", fields.get("lod_tensor")), "tensor", None)


def _names(slots: Iterable[Any]) -> list[str]:
    ordered = sorted(slots, key=lambda slot: _FIRST_SLOTS.get(slot.parameter, 2))
    return [name for slot in ordered for name in slot.arguments]
