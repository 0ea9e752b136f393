"""Names the samples of a data set without loading them."""

from __future__ import annotations

import bisect
import json
import numbers
import os
from collections.abc import Mapping
from typing import Any

from ..runtime.batches import MAX_NAMED_SAMPLES, Batch, input_shape
from ..terms import SampleName

__all__ = ["describe_batch", "sample_name"]


def describe_batch(dataset: Any, indices: Any, data: Any) -> Batch:
    """`data` is the batch of the samples `indices`, which are None if they are not known."""
    try:
        if isinstance(data, dict) and (names := _names_in_data_samples(data.get("data_samples"))):
            return Batch(names, input_shape(data))
        if indices is None:
            return Batch(_names_by_image_id(dataset, data), input_shape(data))
        indices = indices[:MAX_NAMED_SAMPLES] if hasattr(indices, "__len__") else [indices]
        return Batch([sample_name(dataset, index) for index in indices if index is not None], input_shape(data))
    except Exception:  # a batch of a kind not foreseen is still a step
        return Batch()


def _names_in_data_samples(samples: Any) -> list[SampleName]:
    """An OpenMMLab batch carries its paths, which is quicker than asking its data set to unpack them."""
    first = samples[:MAX_NAMED_SAMPLES] if isinstance(samples, list) else []
    paths = [getattr(sample, "img_path", None) or getattr(sample, "lidar_path", None) for sample in first]
    return [str(path) for path in paths] if all(paths) else []


def sample_name(dataset: Any, index: Any) -> SampleName:
    """The file behind `dataset[index]` for the data sets of both trainers, OpenMMLab and both vision libraries; else the index."""
    try:
        if hasattr(dataset, "data_lines"):
            if isinstance(index, (list, tuple)):  # MultiScaleSampler's width, height, index, ratio
                index = index[2]
            if not hasattr(dataset, "data_idx_order_list"):  # PaddleOCR's tables, whose lines are JSON
                return os.path.join(dataset.data_dir, json.loads(dataset.data_lines[index])["filename"])
            order = getattr(dataset, "_index_map", None) or dataset.data_idx_order_list
            line = dataset.data_lines[order[index]]
            name = line.partition(getattr(dataset, "delimiter", "\t").encode())[0].decode(errors="replace").strip()
            return os.path.join(dataset.data_dir, name)
        if hasattr(dataset, "roidbs"):
            return str(dataset.roidbs[index % len(dataset.roidbs)]["im_file"])
        if hasattr(dataset, "db"):  # PaddleDetection's keypoints, one person at a time
            return str(dataset.db[index]["image_file"])
        if hasattr(dataset, "id2name"):  # the same, for whole images
            return os.path.join(dataset.img_prefix, dataset.id2name[dataset.img_ids[index]])
        if hasattr(dataset, "get_data_info"):  # MMEngine's
            info = dataset.get_data_info(index)
            return str(info.get("img_path") or info["lidar_path"])
        if hasattr(dataset, "data_infos"):  # OpenMMLab's before MMEngine
            return os.path.join(dataset.img_prefix or "", dataset.data_infos[index]["filename"])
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


def _names_by_image_id(dataset: Any, data: Any) -> list[SampleName]:
    """For a PaddleDetection batch whose indices were drawn before watching began."""
    if not (isinstance(data, Mapping) and "im_id" in data and hasattr(dataset, "roidbs")):
        return []
    if "_memsafe_files" not in vars(dataset):
        dataset._memsafe_files = {int(row["im_id"][0]): row["im_file"] for row in dataset.roidbs}
    return [dataset._memsafe_files[int(image_id.item())] for image_id in data["im_id"]]
