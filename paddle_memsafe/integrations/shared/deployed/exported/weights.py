"""Splits `.pdiparams`, which holds one record for each weight, in the order of their names."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable

from .program import UnsupportedProgram

__all__ = ["weight_records"]

_HEADER = struct.Struct("<IQIi")  # a version, the levels of a ragged tensor, a version, and the description's length
_ITEM_SIZES = {"BOOL": 1, "INT8": 1, "UINT8": 1, "FP16": 2, "BF16": 2, "INT32": 4, "FP32": 4, "INT64": 8, "FP64": 8}


def weight_records(content: bytes, names: Iterable[str]) -> dict[str, memoryview]:
    from paddle.base.proto.framework_pb2 import VarType

    records, start = {}, 0
    for name in sorted(set(names)):
        if start + _HEADER.size > len(content):
            raise UnsupportedProgram(f"its file of weights lacks {name}")
        _, levels, _, length = _HEADER.unpack_from(content, start)
        data = start + _HEADER.size + length
        tensor = None if levels else VarType.TensorDesc.FromString(content[data - length : data])
        if tensor is None or VarType.Type.Name(tensor.data_type) not in _ITEM_SIZES:
            raise UnsupportedProgram(f"its weight {name} is not a plain tensor")
        stop = data + math.prod(tensor.dims) * _ITEM_SIZES[VarType.Type.Name(tensor.data_type)]
        records[name], start = memoryview(content)[start:stop], stop
    if start != len(content):
        raise UnsupportedProgram("its file of weights does not match its program")
    return records
