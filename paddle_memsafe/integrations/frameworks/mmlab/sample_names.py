"""The files behind OpenMMLab's data sets."""

from __future__ import annotations

import os
from typing import Any

from ....runtime.batches import MAX_NAMED_SAMPLES
from ....terms import SampleName

__all__ = ["file_of", "files_in"]


def file_of(dataset: Any, index: Any) -> str | None:
    if hasattr(dataset, "get_data_info"):  # MMEngine's
        info = dataset.get_data_info(index)
        return str(info.get("img_path") or info["lidar_path"])
    if hasattr(dataset, "data_infos"):  # before MMEngine
        return str(os.path.join(dataset.img_prefix or "", dataset.data_infos[index]["filename"]))
    return None


def files_in(dataset: Any, data: Any, has_indices: bool) -> list[SampleName]:
    """A batch carries its paths, which is quicker than asking its data set to unpack them."""
    samples = data.get("data_samples") if isinstance(data, dict) else None
    first = samples[:MAX_NAMED_SAMPLES] if isinstance(samples, list) else []
    paths = [getattr(sample, "img_path", None) or getattr(sample, "lidar_path", None) for sample in first]
    return [str(path) for path in paths] if all(paths) else []
