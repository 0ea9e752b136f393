"""Reads and writes `.json`, the format of Paddle 3.

An entry has its kind under `#`, attributes under `A`, inputs under `I` and outputs under `O`. A value has its number
under `%` and its type under `TT`. The number 0 is an optional input that was left out.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from .program import Operation, UnsupportedProgram, Variable

__all__ = ["PirProgram"]

_Entry = dict[str, Any]
# For each kind, the position and name of an input that the older format has as an attribute.
_ATTRIBUTE_INPUTS = {
    "concat": (1, "axis"),
    "pool2d": (1, "ksize"),
    "conv2d_transpose": (2, "output_size"),
    "depthwise_conv2d_transpose": (2, "output_size"),
}
_HARMLESS_IN_PLACE = ("batch_norm_", "assign_value_", "share_data_")


class PirProgram:
    suffix = ".json"

    def __init__(self, content: bytes) -> None:
        document = json.loads(content)
        self._header = document["base_code"]
        self.operations: list[Operation] = []
        self.variables: dict[str, Variable] = {}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.weights: dict[str, str] = {}
        self.has_control_flow = False
        self.obstacle: str | None = None
        self._values: dict[str, _Entry] = {}
        self._makers: dict[str, _Entry] = {}
        for entry in document["program"]["regions"][0]["blocks"][0]["ops"]:
            self._read(entry)
        self.inputs.sort(key=lambda name: _attributes(self._makers[name])["name"])

    def _read(self, entry: _Entry) -> None:
        kind = _kind(entry)
        self.has_control_flow |= "regions" in entry
        if kind.endswith("_") and kind not in _HARMLESS_IN_PLACE:
            self.obstacle = f"its {kind} changes a variable in place"
        values = [entry["O"]] if kind == "p" else entry["O"]
        for value in values:
            self._values[_name(value)], self._makers[_name(value)] = value, entry
            if value["TT"].get("#") == "0.t_dtensor":
                dtype, shape = value["TT"]["D"][:2]
                self.variables[_name(value)] = Variable(tuple(shape), dtype["#"] == "0.t_f32")
        outputs = [_name(value) for value in values if value["%"]]
        if kind == "p":
            self.weights[outputs[0]] = entry["A"][3]
        elif kind in ("data", "feed"):
            self.inputs += outputs
        elif kind == "fetch":
            self.outputs.append(_name(entry["I"][0]))
        elif entry["#"] == "0.split":  # it unpacks a list, which cannot pass from one predictor to another
            index = next(i for i, each in enumerate(self.operations) if _name(entry["I"][0]) in each.outputs)
            maker = self.operations[index]
            self.operations[index] = replace(maker, outputs=[*maker.outputs, *outputs], entries=[*maker.entries, entry])
        elif entry["#"] != "0.combine":
            self.operations.append(self._operation(entry, outputs))

    def _operation(self, entry: _Entry, outputs: list[str]) -> Operation:
        """It includes the entries that pack its lists, and the constants that are really its attributes."""
        kind, attributes = _kind(entry).rstrip("_"), _attributes(entry)
        inputs: list[str] = []
        entries: list[_Entry] = []
        position, attribute = _ATTRIBUTE_INPUTS.get(kind, (None, ""))
        for index, name in enumerate(map(_name, entry["I"])):
            maker = self._makers.get(name) if name != "v0" else None
            if maker and maker["#"] == "0.combine":
                inputs += map(_name, maker["I"])
                entries.append(maker)
            elif maker and index == position and _kind(maker) in ("full", "full_int_array"):
                attributes[attribute] = _attributes(maker)["value"]
                entries.append(maker)
            elif maker:
                inputs.append(name)
        return Operation(kind, inputs, outputs, attributes, [*entries, entry])

    def with_paddings(self, operation: Operation, paddings: list[int]) -> Operation:
        entry = copy.deepcopy(operation.entries[-1])
        for attribute in entry["A"]:
            if attribute["N"] == "paddings":
                attribute["AT"]["D"] = [{"#": "0.a_i32", "D": padding} for padding in paddings]
            elif attribute["N"] == "padding_algorithm":
                attribute["AT"]["D"] = "EXPLICIT"
        return replace(operation, entries=[*operation.entries[:-1], entry])

    def serialise(
        self, operations: Sequence[Operation], weights: Iterable[str], inputs: Sequence[str], outputs: Sequence[str]
    ) -> bytes:
        by_first_output = {_name(entry["O"][0]): entry for operation in operations for entry in operation.entries}
        entries = [*(self._makers[name] for name in weights), *map(self._data, inputs), *by_first_output.values()]
        entries += [self._fetch(name, column) for column, name in enumerate(outputs)]
        block = {"#": "block_0", "args": [], "ops": entries}
        program = {"regions": [{"#": "region_0", "blocks": [block]}]}
        return json.dumps({"base_code": self._header, "program": program}).encode()

    def _data(self, name: str) -> _Entry:
        value = copy.deepcopy(self._values[name])
        dtype, shape = value["TT"]["D"][:2]
        if len(shape) == 4:
            shape[2:] = -1, -1  # a band is smaller than a size that was fixed at the export
        if dtype["#"] not in _DTYPES:
            raise UnsupportedProgram(f"it has a variable of the type {dtype['#']}")
        attributes = [
            _attribute("name", "0.a_str", name),
            _attribute("shape", "1.a_intarray", shape),
            _attribute("dtype", "1.a_dtype", _DTYPES[dtype["#"]]),
            _attribute("place", "1.a_place", [0, 0, ""]),
        ]
        return {"#": "1.data", "A": attributes, "I": [], "O": [value], "OA": []}

    def _fetch(self, name: str, column: int) -> _Entry:
        value = self._values[name]
        attributes = [_attribute("name", "0.a_str", name), _attribute("col", "0.a_i32", column)]
        fetched = {**value, "%": len(self._values) + 1 + column}
        persistable = _attribute("persistable", "0.a_array", [{"#": "0.a_bool", "D": True}])
        return {"#": "1.fetch", "A": attributes, "I": [{"%": value["%"]}], "O": [fetched], "OA": [persistable]}


_DTYPES = {"0.t_f32": "float32", "0.t_f64": "float64", "0.t_i32": "int32", "0.t_i64": "int64", "0.t_bool": "bool"}


def _kind(entry: _Entry) -> str:
    return str(entry["#"]).rpartition(".")[2]


def _name(value: _Entry) -> str:
    return f"v{value['%']}"


def _attribute(name: str, kind: str, value: Any) -> _Entry:
    return {"N": name, "AT": {"#": kind, "D": value}}


def _attributes(entry: _Entry) -> dict[str, Any]:
    def plain(typed: _Entry) -> Any:
        return [plain(item) for item in typed["D"]] if typed["#"] == "0.a_array" else typed.get("D")

    return {attribute["N"]: plain(attribute["AT"]) for attribute in entry.get("A", ())}
