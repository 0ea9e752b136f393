"""What the bounded assigners share: the size of a chunk, the merging of chunks, and the comparison with stock."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ....guards.chunks import boxes_per_chunk
from ....runtime import UnrecognisedCode, current
from ....terms import DeviceKind, Guard
from ....trainers.ppdet.costs import ASSIGNERS
from ...frameworks.paddle.protocols import Tensor

__all__ = ["BestBox", "Claims", "arguments_of", "chunk_size", "compare_once", "count_saving"]


def arguments_of(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> SimpleNamespace:
    """The arguments of a call by name, with the defaults. Their order differs between releases."""
    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


def chunk_size(assigner: str, anchors: int, tensor: Tensor) -> int:
    """Boxes in a chunk. `anchors` counts those of all images that are handled together, on the device of `tensor`."""
    device = DeviceKind.CPU if tensor.place.is_cpu_place() else DeviceKind.GPU
    return boxes_per_chunk(ASSIGNERS[assigner].per_pair * anchors, device)


def count_saving(assigner: str, pairs: int) -> None:
    """`pairs` of a box and an anchor were not held at once."""
    current().reporter.guard_acted(Guard.ASSIGNED, ASSIGNERS[assigner].per_pair * pairs)


class BestBox:
    """For each anchor, the box with the highest value so far. Of equal values the first wins, as in `argmax`."""

    def __init__(self) -> None:
        self.value: Any = None
        self.index: Any = None
        self.extra: Any = None
        """That box's entry of `extras`."""

    def add(self, values: Tensor, chunk: slice, extras: Any = None) -> None:
        """`values` and `extras` are `[..., c, L]`."""
        import paddle

        within = values.argmax(axis=-2)
        found = {"value": values.max(axis=-2), "index": within + chunk.start}
        if extras is not None:
            found["extra"] = extras.take_along_axis(within.unsqueeze(-2), extras.ndim - 2).squeeze(-2)
        is_better = None if self.value is None else found["value"] > self.value
        for name, new in found.items():
            setattr(self, name, new if is_better is None else paddle.where(is_better, new, getattr(self, name)))


class Claims:
    """For each anchor, how many boxes have claimed it so far, and which one if that was just one."""

    def __init__(self) -> None:
        self.count: Any = None
        self.index: Any = None
        """The sum of the boxes' indices. So it is 0 where none has, as stock's `argmax` gives."""

    def add(self, mask: Tensor, chunk: slice) -> None:
        """`mask` is `[B, c, L]`, with 1 for a claim and 0 elsewhere."""
        import paddle

        mask = mask.astype("int32")
        indices = paddle.arange(chunk.start, chunk.stop, dtype="int32").unsqueeze(-1)
        count, index = mask.sum(axis=-2).astype("int64"), (mask * indices).sum(axis=-2).astype("int64")
        self.count = count if self.count is None else self.count + count
        self.index = index if self.index is None else self.index + index


class _Compared(dict[Hashable, "int | None"]):
    """For each way in which an assigner is used: how many outputs stock has, or None if ours differed."""


def compare_once(use: Hashable, stock: Callable[[], Sequence[Any]], ours: Callable[[], Sequence[Any]]) -> int:
    """Run both on a small part of the real input, the first time, and return the number of stock's outputs.

    This covers the user's device, AMP mode and edits of the assigner. A difference raises `UnrecognisedCode`.
    """
    compared = current().state(_Compared)
    if use not in compared:
        expected = stock()
        is_same = all(_is_same(theirs, mine) for theirs, mine in zip(expected, ours()))
        compared[use] = len(expected) if is_same else None
    outputs = compared[use]
    if outputs is None:
        raise UnrecognisedCode("the chunks gave other targets than stock")
    return outputs


def _is_same(first: Tensor, second: Tensor) -> bool:
    return bool(first.dtype == second.dtype and np.array_equal(first.numpy(), second.numpy(), equal_nan=True))
