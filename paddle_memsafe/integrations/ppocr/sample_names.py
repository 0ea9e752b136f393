"""The files behind PaddleOCR's data sets."""

from __future__ import annotations

import json
import os
from typing import Any

from ...terms import SampleName

__all__ = ["file_of", "files_in"]


def file_of(dataset: Any, index: Any) -> str | None:
    if not hasattr(dataset, "data_lines"):
        return None
    if isinstance(index, (list, tuple)):  # MultiScaleSampler's width, height, index, ratio
        index = index[2]
    if not hasattr(dataset, "data_idx_order_list"):  # tables, whose lines are JSON
        return str(os.path.join(dataset.data_dir, json.loads(dataset.data_lines[index])["filename"]))
    order = getattr(dataset, "_index_map", None) or dataset.data_idx_order_list
    line = dataset.data_lines[order[index]]
    name = line.partition(getattr(dataset, "delimiter", "\t").encode())[0].decode(errors="replace").strip()
    return str(os.path.join(dataset.data_dir, name))


def files_in(dataset: Any, data: Any, has_indices: bool) -> list[SampleName]:
    """Its batches hold no names."""
    return []
