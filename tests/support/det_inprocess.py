"""Builds real PaddleDetection trainers inside the test process."""

import copy
import json
import sys
from contextlib import contextmanager

import pycocotools.mask as coco

from .process import SUPPORT

sys.path.append(str(SUPPORT))

from det_tool import build
from ppdet.core.workspace import global_config


@contextmanager
def trainer_for(folder, mode, **options):
    """PaddleDetection keeps its config in a global, which this puts back afterwards."""
    saved = {key: copy.copy(value) for key, value in global_config.items()}
    try:
        yield build(str(folder / "job.yml"), mode, {"output_eval": str(folder), "save_dir": str(folder), **options})
    finally:
        global_config.clear()
        global_config.update(saved)


def evaluate(folder, name="mask.json", **options):
    """The mask results that an evaluation saves."""
    with trainer_for(folder, "eval", **options) as trainer:
        trainer.evaluate()
    return json.loads((folder / name).read_text())


def assert_same_results(ours, stock, ties=2):
    """The same detections and scores, and the same masks but for a few pixels that tie with the threshold."""
    assert len(ours) == len(stock)
    assert sum(coco.area(result["segmentation"]) > 0 for result in stock) > 0
    for a, b in zip(ours, stock):
        assert (a["image_id"], a["category_id"]) == (b["image_id"], b["category_id"])
        assert abs(a["score"] - b["score"]) <= 1e-5
        assert a["segmentation"]["size"] == b["segmentation"]["size"]
        assert (coco.decode(a["segmentation"]) != coco.decode(b["segmentation"])).sum() <= ties
