"""A PaddleDetection project on generated data: a config, a training set and trained weights."""

import json
import shutil

from .process import CLI, SUPPORT, python
from .shapes import write_shapes

TOOL = SUPPORT / "det_tool.py"
PHOTO = (2848, 4288)
# With these every image has the full 100 detections, as an under-trained model gives at its first evaluation.
HUNDRED_DETECTIONS = {
    "BBoxPostProcess": {"nms": {"score_threshold": 0.0, "nms_threshold": 0.9}},
    "RPNHead": {"test_proposal": {"pre_nms_top_n": 300, "post_nms_top_n": 200}},
}


def train_project(folder, epochs=2):
    """Train the tiny Mask R-CNN with stock code, leaving `model.yml` and `trained.pdparams` in `folder`."""
    write_shapes(folder / "data/train", [(64, 96)] * 200)
    write_shapes(folder / "data/val", [(128, 192)] * 10, seed=1)
    shutil.copy(SUPPORT / "tiny_mask_rcnn.yml", folder / "model.yml")
    result = python(TOOL, "train", "-c", "model.yml", "-o", f"epoch={epochs}", cwd=folder).result
    shutil.move(next((folder / "out").rglob("model_final.pdparams")), folder / "trained.pdparams")
    return result


def write_config(project, folder, val=None, bases=(), **overrides):
    """Write `folder/job.yml`: the project's trained model, evaluated on `val`."""
    val = str(val or project / "data/val")
    config = {
        "_BASE_": [str(path) for path in (project / "model.yml", *bases)],
        "weights": str(project / "trained.pdparams"),
        "TrainDataset": {"dataset_dir": str(project / "data/train")},
        "EvalDataset": {"dataset_dir": val},
        "TestDataset": {"dataset_dir": val},
    }
    for key, value in overrides.items():
        config[key] = {**config[key], **value} if isinstance(config.get(key), dict) else value
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yml").write_text(json.dumps(config))
    return folder


def run_tool(folder, mode, *args, protected=True, settings=(), **options):
    """Run the trainer on `folder/job.yml`, through `paddle-memsafe run` or plainly."""
    launcher = [*CLI, "run", *(f"--set={setting}" for setting in settings)] if protected else []
    return python(*launcher, TOOL, mode, "-c", "job.yml", *args, cwd=folder, **options)
