"""The files behind PaddleDetection's data sets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ...terms import SampleName

__all__ = ["file_of", "files_in"]


def file_of(dataset: Any, index: Any) -> str | None:
    if hasattr(dataset, "roidbs"):
        return str(dataset.roidbs[index % len(dataset.roidbs)]["im_file"])
    if hasattr(dataset, "db"):  # keypoints, one person at a time
        return str(dataset.db[index]["image_file"])
    if hasattr(dataset, "id2name"):  # keypoints, for whole images
        return str(os.path.join(dataset.img_prefix, dataset.id2name[dataset.img_ids[index]]))
    return None


def files_in(dataset: Any, data: Any, has_indices: bool) -> list[SampleName]:
    """For a batch whose indices were drawn before watching began."""
    if has_indices or not (isinstance(data, Mapping) and "im_id" in data and hasattr(dataset, "roidbs")):
        return []
    if "_memsafe_files" not in vars(dataset):
        dataset._memsafe_files = {int(row["im_id"][0]): row["im_file"] for row in dataset.roidbs}
    return [dataset._memsafe_files[int(image_id.item())] for image_id in data["im_id"]]
