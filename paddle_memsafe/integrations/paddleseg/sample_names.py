"""The files behind PaddleSeg's data sets."""

from __future__ import annotations

from typing import Any

from ...terms import SampleName

__all__ = ["file_of", "files_in"]


def file_of(dataset: Any, index: Any) -> str | None:
    if not (hasattr(dataset, "file_list") and hasattr(dataset, "ignore_index")):
        return None
    image, *_labels = dataset.file_list[index]
    return image if isinstance(image, str) else None


def files_in(dataset: Any, data: Any, has_indices: bool) -> list[SampleName]:
    """Its batches hold no names."""
    return []
