"""Describes a batch for the record: which samples it holds, its shape, and where in the run it comes."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..terms import SampleName

__all__ = ["MAX_NAMED_SAMPLES", "Batch", "Position", "input_shape", "sample_list", "shape_of"]

MAX_NAMED_SAMPLES = 16


class Position(NamedTuple):
    """Where a trainer is in its run."""

    phase: str
    epoch: int | None


@dataclass(frozen=True)
class Batch:
    samples: Sequence[SampleName] = ()
    shape: Sequence[int] | None = None


def input_shape(data: Any) -> list[int] | None:
    """The shape of a batch's `image` or `img`, else of its first array."""
    images = data.get("inputs") if isinstance(data, dict) else None
    if isinstance(images, list):  # OpenMMLab pads and stacks them later
        shapes = [image.shape for image in images if hasattr(image, "shape")]
        return [len(shapes), *(int(max(sides)) for sides in zip(*shapes))] if shapes else None
    while isinstance(data, (list, tuple, Mapping)) and data:
        if isinstance(data, Mapping):
            data = data[next(key for key in ("image", "img", *data) if key in data)]
        else:
            data = data[0]
    shape = getattr(data, "shape", None)
    return None if shape is None or callable(shape) else list(map(int, shape))


def shape_of(value: Any) -> list[int] | None:
    """The shape that a user means by a shape, a tensor or a batch."""
    try:
        is_shape = isinstance(value, (tuple, list)) and isinstance(value[0], (int, numbers.Integral))
        return list(map(int, value)) if is_shape else input_shape(value)
    except (TypeError, ValueError, IndexError):
        return None


def sample_list(sample: Any) -> list[SampleName]:
    """The names that a user means by a path, an index, or a list or an array of them."""
    sample = sample.tolist() if hasattr(sample, "tolist") else sample
    samples = sample[:MAX_NAMED_SAMPLES] if isinstance(sample, (list, tuple, range)) else [sample]
    return [item if isinstance(item, int) else str(item) for item in samples]
