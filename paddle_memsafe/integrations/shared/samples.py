"""Names the samples of a data set without loading them."""

from __future__ import annotations

import bisect
import functools
import numbers
import os
from typing import Any, Protocol

from ...runtime.batches import MAX_NAMED_SAMPLES, Batch, input_shape
from ...terms import SampleName
from ...trainers import TRAINERS
from .. import import_adapter

__all__ = ["Names", "describe_batch", "sample_name"]


class Names(Protocol):
    """What a trainer's module `sample_names` provides. Both functions are asked about every data set."""

    def file_of(self, dataset: Any, index: Any) -> str | None:
        """The file behind `dataset[index]`, or None if the data set is not this trainer's."""

    def files_in(self, dataset: Any, data: Any, has_indices: bool) -> list[SampleName]:
        """The files that a batch names itself. Empty if it does not, or if its indices are the better way."""


@functools.cache
def _trainers_names() -> list[Names]:
    return [import_adapter(trainer.sample_names) for trainer in TRAINERS if trainer.sample_names]


def describe_batch(dataset: Any, indices: Any, data: Any) -> Batch:
    """`data` is the batch of the samples `indices`, which are None if they are not known."""
    try:
        for names in _trainers_names():
            if files := names.files_in(dataset, data, indices is not None):
                return Batch(files, input_shape(data))
        indices = indices[:MAX_NAMED_SAMPLES] if hasattr(indices, "__len__") else [indices]
        return Batch([sample_name(dataset, index) for index in indices if index is not None], input_shape(data))
    except Exception:  # a batch of a kind not foreseen is still a step
        return Batch()


def sample_name(dataset: Any, index: Any) -> SampleName:
    """The file behind `dataset[index]` for the data sets of the trainers and of both vision libraries; else the index."""
    try:
        for names in _trainers_names():
            if (file := names.file_of(dataset, index)) is not None:
                return file
        if hasattr(dataset, "indices"):  # a Subset
            return sample_name(dataset.dataset, dataset.indices[index])
        if hasattr(dataset, "cumulative_sizes"):  # a ConcatDataset
            part = bisect.bisect(dataset.cumulative_sizes, index)
            name = sample_name(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
            return name if isinstance(name, str) else int(index)
        entry = dataset.samples[index]
        entry = entry[0] if isinstance(entry, tuple) else entry
        if isinstance(entry, (str, os.PathLike)):
            return str(entry)
    except Exception:  # some other data set that happens to have such attributes
        pass
    return int(index) if isinstance(index, numbers.Integral) else str(index)[:200]
