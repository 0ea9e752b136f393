"""Names the samples of a data set without loading them."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from typing import Any

from ..terms import SampleName

__all__ = ["names_by_image_id", "sample_name"]


def sample_name(dataset: Any, index: Any) -> SampleName:
    """The file behind `dataset[index]` for the data sets of both trainers and of `paddle.vision`; else the index."""
    try:
        if hasattr(dataset, "data_lines"):
            if isinstance(index, (list, tuple)):  # MultiScaleSampler's width, height, index, ratio
                index = index[2]
            order = getattr(dataset, "_index_map", None) or dataset.data_idx_order_list
            line = dataset.data_lines[order[index]]
            name = line.partition(getattr(dataset, "delimiter", "\t").encode())[0].decode(errors="replace").strip()
            return os.path.join(dataset.data_dir, name)
        if hasattr(dataset, "roidbs"):
            return str(dataset.roidbs[index % len(dataset.roidbs)]["im_file"])
        entry = dataset.samples[index]
        entry = entry[0] if isinstance(entry, tuple) else entry
        if isinstance(entry, (str, os.PathLike)):
            return str(entry)
    except Exception:  # some other data set that happens to have such attributes
        pass
    return int(index) if isinstance(index, numbers.Integral) else str(index)[:200]


def names_by_image_id(dataset: Any, data: Any) -> list[SampleName]:
    """For a PaddleDetection batch whose indices were drawn before watching began."""
    if not (isinstance(data, Mapping) and "im_id" in data and hasattr(dataset, "roidbs")):
        return []
    if "_memsafe_files" not in vars(dataset):
        dataset._memsafe_files = {int(row["im_id"][0]): row["im_file"] for row in dataset.roidbs}
    return [dataset._memsafe_files[int(image_id.item())] for image_id in data["im_id"]]
