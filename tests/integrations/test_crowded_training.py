"""PaddleDetection on an image with thousands of boxes: predicted, prevented, explained, and saved."""

import json
import re
import shlex

import pytest

from paddle_memsafe.sizes import GIB
from tests.support import det_project
from tests.support.process import CLI, python
from tests.support.reports import as_json, only
from tests.support.shapes import write_shapes

CAP = 2 * GIB
BOXES = 3000
ANCHORS = 3 * (96 * 96 + 48 * 48 + 24 * 24)


@pytest.fixture
def crowded(project, tmp_path):
    """Faster R-CNN on three images, of which the last has 3,000 boxes."""
    data = write_shapes(tmp_path / "train", [(64, 64), (64, 64), (384, 384)])
    labels = json.loads((data / "ann.json").read_text())
    labels["annotations"] = [entry for entry in labels["annotations"] if entry["image_id"] != labels["images"][2]["id"]]
    for index in range(BOXES):
        box = {"bbox": [index % 60 * 6, index // 60 * 7, 12, 14], "area": 168, "image_id": labels["images"][2]["id"]}
        labels["annotations"].append({**labels["annotations"][0], **box, "id": 1000 + index})
    (data / "ann.json").write_text(json.dumps(labels))
    parts = {"backbone": "ResNet", "neck": "FPN", "rpn_head": "RPNHead", "bbox_head": "BBoxHead"}
    return det_project.write_config(
        project,
        tmp_path,
        architecture="FasterRCNN",
        FasterRCNN={**parts, "bbox_post_process": "BBoxPostProcess"},
        RPNHead={"anchor_generator": {"aspect_ratios": [0.5, 1.0, 2.0]}},
        TrainDataset={"dataset_dir": str(data), "data_fields": ["image", "gt_bbox", "gt_class", "is_crowd"]},
        TrainReader={"batch_size": 1, "shuffle": False},
        weights="",
        epoch=1,
        use_ema=True,
    )


def test_scan_prices_the_assignment(crowded):
    finding = only(as_json("scan", "-c", crowded / "job.yml", "--budget", "2GiB"), "dense-ground-truth")
    assert (finding["severity"], finding["bytes"]) == ("error", 41 * BOXES * ANCHORS)
    assert (finding["sample"], finding["options"]) == (str(crowded / "train/img/2.jpg"), ["memsafe.targets=bounded"])


@pytest.mark.parametrize(
    ("parts", "size", "options"),
    [
        (
            {"transformer": {"name": "RTDETRTransformer", "num_denoising": 100}},
            264 * 6300**2,
            ["memsafe.recompute=true"],
        ),
        ({"head": {"name": "YOLOXHead", "fpn_strides": [2], "assigner": "SimOTAAssigner"}}, 41 * BOXES * 192**2, None),
    ],
    ids=["denoising", "an assigner with no guard"],
)
def test_scan_prices_what_bounded_targets_leave(crowded, parts, size, options):
    config = {**json.loads((crowded / "job.yml").read_text()), "architecture": "Other", "Other": parts, "memsafe": True}
    (crowded / "job.yml").write_text(json.dumps(config))
    finding = only(as_json("scan", "-c", crowded / "job.yml", "--budget", "2GiB"), "dense-ground-truth")
    assert (finding["bytes"], finding.get("options")) == (size, options)


@pytest.mark.trainer
@pytest.mark.slow
def test_stock_runs_out_and_is_saved_and_the_fix_resumes(crowded):
    earlier = crowded / "out/job/memsafe_rescue.pdparams"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("the user's")
    failed = det_project.run_tool(crowded, "train", settings=["targets=off"], cap=CAP)
    finding = only(as_json("report", crowded / "out"), "oom")
    assert (failed.status, finding["cause"], "3,000 boxes" in finding["message"]) == (1, "dense-ground-truth", True)
    saved = re.search(r"resume it: paddle-memsafe run --set targets=off .* -c job.yml --resume=(.+)", failed.err)[1]
    assert (saved, earlier.read_text()) == ("out/job/memsafe_rescue_2", "the user's")
    resumed = python(*CLI, *shlex.split(finding["fix"])[1:], "-r", saved, cwd=crowded, cap=CAP).result
    assert resumed["steps"] == 2 + 3
    (use,) = as_json("report", crowded / "out")["ranks"][0]["guards"]
    assert (use["guard"], use["count"], use["saved"]) == ("assigned", 2, pytest.approx(41 * BOXES * ANCHORS, rel=0.01))


HALF_AN_UPDATE = """
import det_tool, paddle
from paddle.optimizer import AdamW
stock, calls = AdamW._append_optimize_op, []
def update(*args):
    calls.append(1)
    if len(calls) == 100:
        paddle.zeros([1 << 30])
    return stock(*args)
AdamW._append_optimize_op = update
det_tool.main()
"""


def test_half_an_update_is_not_saved(crowded):
    (crowded / "s.py").write_text(HALF_AN_UPDATE)
    run = python(*CLI, "run", "s.py", "train", "-c", "job.yml", cwd=crowded, cap=CAP)
    assert (run.status, "in the middle of an update" in run.err, list(crowded.rglob("*.pd*"))) == (1, True, [])
