"""The worst training batches of a PaddleDetection data set."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ...guards.arguments import leaves
from ...runtime.rewiring import temporary_attr
from ..shared.dry_run.session import spread_over
from ..shared.dry_run.steps import bytes_in

__all__ = ["Labels", "WorstBatches", "labels_of"]

_DRAWS = 8  # of a sample's random augmentation, among which the worst is kept
_USUAL_BATCHES = 4
_USUAL_BATCH_SIZE = 8


class Labels(NamedTuple):
    """What is known of each sample without loading it."""

    boxes: np.ndarray
    heights: np.ndarray
    widths: np.ndarray


def labels_of(dataset: Any) -> Labels | None:
    """None for a data set that lists no image sizes, such as one of lanes or of single people."""
    if getattr(dataset, "roidbs", None):
        rows = [(len(row.get("gt_bbox", ())), row.get("h"), row.get("w")) for row in dataset.roidbs]
    elif hasattr(dataset, "coco") and hasattr(dataset, "img_ids"):  # the keypoints of whole images
        images = dataset.coco.loadImgs(dataset.img_ids)
        rows = [(len(dataset.coco.imgToAnns[image["id"]]), image["height"], image["width"]) for image in images]
    else:
        return None
    return Labels(*np.array([(boxes, height or 1, width or 1) for boxes, height, width in rows], float).T)


class WorstBatches:
    """Batches of the samples with the most boxes, the tallest and the widest, after the trainer's own transforms."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate, self._batch_size = loader.dataset, loader._batch_transforms, loader.batch_size
        self._dataset.set_epoch(0)
        self._rng = np.random.default_rng(0)
        self.usual_sample_bytes = self._mean_sample_bytes()
        self._usual_sizes = []
        for op, name, largest in _largest_sizes(
            (*loader._sample_transforms.transforms_cls, *self._collate.transforms_cls)
        ):
            self._usual_sizes.append((op, name, getattr(op, name)))
            setattr(op, name, largest)
        labels = labels_of(self._dataset)
        self._by_boxes = np.argsort(-labels.boxes, kind="stable").tolist() if labels else spread_over(self._dataset)
        self.crowded_index, self.most_boxes = self._by_boxes[0], int(labels.boxes.max()) if labels else 0
        crowded = self._draws(self.crowded_index)
        has_sizes = labels is not None and labels.heights.max() > 1
        if labels and has_sizes:
            _, heights, widths = labels
            shapes = (heights / widths, widths / heights, heights * widths)  # the last counts where nothing resizes
            extremes = dict.fromkeys(int(np.argmax(values)) for values in shapes)
            drawn = crowded + [sample for index in extremes for sample in self._draws(index)]
        else:
            drawn = crowded + [self._dataset[index] for index in spread_over(self._dataset)]
        self._first = max(crowded, key=lambda sample: len(sample.get("gt_bbox", ())))
        is_one_size = len({_size(sample) for sample in drawn}) == 1
        self._extremes = [] if is_one_size else [max(drawn, key=functools.partial(_side, axis)) for axis in (0, 1)]
        self.may_miss_sizes = not has_sizes and not is_one_size
        """Whether a sample that was not looked at could be larger."""

    def of_size(self, size: int) -> Any:
        """The extreme samples are collated too, so that the batch is padded to their shape, and then cut off."""
        fillers = [self._dataset[self._by_boxes[index % len(self._by_boxes)]] for index in range(1, size)]
        batch = self._collated([self._first, *fillers, *self._extremes])
        return {key: self._cut(values, size) for key, values in batch.items()} if self._extremes else batch

    def usual(self, size: int) -> Any:
        """A batch such as an epoch draws, at any of the sizes that its resizes can take."""
        with ExitStack() as stack:
            for op, name, sizes in self._usual_sizes:
                stack.enter_context(temporary_attr(op, name, sizes))
            return self._random_batch(size)

    def singles(self) -> dict[str, Any]:
        """Batches of one, by a description of their sample. None if they would all be like `of_size(1)`."""
        names = ("the sample with the most boxes", "the tallest sample", "the widest sample")
        distinct: dict[int, tuple[str, Any]] = {}
        for name, sample in zip(names, (self._first, *self._extremes)):
            distinct.setdefault(id(sample), (name, self._collated([sample])))
        shapes = {tuple(batch["image"].shape) for _, batch in distinct.values()}
        return {} if shapes == {tuple(self.of_size(1)["image"].shape)} else dict(distinct.values())

    def _cut(self, values: Any, size: int) -> Any:
        """A field that is a list in each sample is collated into a list of arrays, each with a row for every sample."""
        if self._collate.collate_batch and isinstance(values, list) and isinstance(leaves(values)[0], np.ndarray):
            return [self._cut(part, size) for part in values]
        return values[:size]

    def _mean_sample_bytes(self) -> int:
        """The batches that wait in the loader's queue are ordinary ones."""
        size = min(self._batch_size, _USUAL_BATCH_SIZE)
        return sum(bytes_in(self._random_batch(size)) for _ in range(_USUAL_BATCHES)) // (_USUAL_BATCHES * size)

    def _random_batch(self, size: int) -> Any:
        indices = self._rng.integers(len(self._dataset), size=size).tolist()
        return self._collate([self._dataset[index] for index in indices])

    def _draws(self, index: int) -> list[Any]:
        return [self._dataset[index] for _ in range(_DRAWS)]

    def _collated(self, samples: Sequence[Any]) -> Any:
        return self._collate([copy.deepcopy(sample) for sample in samples])


def _size(sample: Any) -> tuple[int, int]:
    """The image's height and width, whether its channels come first or last."""
    shape = sample["image"].shape[-3:]
    height, width = shape[1:] if shape[0] <= 4 else shape[:2]
    return int(height), int(width)


def _side(axis: int, sample: Any) -> int:
    return _size(sample)[axis]


def _largest_sizes(ops: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each random resize, also inside `RandomSelect`, with the attribute and value that make it take its largest size."""
    for op in ops:
        name = type(op).__name__
        if name in ("RandomResize", "BatchRandomResize") and getattr(op, "random_range", False):
            yield op, "target_size", [op.target_size[-1]] * 2
        elif name in ("RandomResize", "BatchRandomResize") and op.random_size:
            yield op, "target_size", [max(op.target_size, key=lambda size: math.prod(np.broadcast_to(size, 2)))]
        elif name == "RandomShortSideResize":
            yield op, "short_side_sizes", [max(op.short_side_sizes)]
        for branch in ("transforms1", "transforms2"):
            yield from _largest_sizes(getattr(getattr(op, branch, None), "transforms_cls", ()))
