"""PaddleX's real runner starts a trainer in a child Python."""

import pytest

from paddle_memsafe.sizes import GIB
from tests.support.det_project import HUNDRED_DETECTIONS, PHOTO, write_config
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes
from tests.support.shapes import write_shapes

DRIVER = """
import os, paddle_memsafe
from paddlex_runners import runner
before = dict(os.environ)
{before_import}
trainer = runner({task!r}, {name!r}, "checkout")
{after_import}
trainer.train(os.path.abspath("job.yml"), [], "cpu", None, "output")
assert dict(os.environ) == before
"""
DETECTION = {"task": "PaddleDetection_api.instance_seg", "name": "InstanceSegRunner"}
REAL_TRAINER = "import sys, det_tool\nsys.argv.insert(1, 'train')\ndet_tool.main()"
SHOWS_SETTINGS = """
import json
from paddle_memsafe.runtime import current, settings
print("RESULT", json.dumps([current().is_protecting, settings().paste, settings().log_dir]))
"""


def train(folder, tool, launcher=(), before_import="", after_import="", runner=DETECTION):
    (folder / "checkout/tools").mkdir(parents=True, exist_ok=True)
    (folder / "checkout/tools/train.py").write_text(tool)
    (folder / "main.py").write_text(DRIVER.format(before_import=before_import, after_import=after_import, **runner))
    return python(*launcher, "main.py", cwd=folder, cap=3 * GIB)


@pytest.mark.trainer
@pytest.mark.parametrize("how", ["stock", "enable", "run"])
def test_validation_on_a_photo_under_a_cap(project, tmp_path, how):
    photos = write_shapes(tmp_path / "val", [PHOTO], seed=1)
    write_config(project, tmp_path, photos, TrainDataset={"sample_num": 2}, epoch=1, **HUNDRED_DETECTIONS)
    launcher = [*CLI, "run", "--set", "log_dir=logs"] if how == "run" else []
    run = train(tmp_path, REAL_TRAINER, launcher, "paddle_memsafe.enable(log_dir='logs')" if how == "enable" else "")
    if how == "stock":
        assert (run.status, "MemoryError" in run.err) == (1, True)
    else:
        assert run.result["mask_ap"] > 0.2
        output = as_json("report", tmp_path / "logs")
        assert (output["ranks"][0]["steps"], codes(output)) == ({"train": 1, "eval": 1}, [])


def test_keywords_reach_the_child_and_set_beats_them(tmp_path):
    enable = "paddle_memsafe.enable(paste='cap', log_dir='logs')"
    assert train(tmp_path, SHOWS_SETTINGS, after_import=enable).result == [True, "cap", str(tmp_path / "logs")]
    launcher = [*CLI, "run", "--set", "paste=chunk"]
    assert train(tmp_path, SHOWS_SETTINGS, launcher, after_import=enable).result[:2] == [True, "chunk"]


def test_disable_undoes_it(tmp_path):
    run = train(tmp_path, SHOWS_SETTINGS, (), "paddle_memsafe.enable(paste='cap')", "paddle_memsafe.disable()")
    assert run.result == [False, "rle", None]


@pytest.mark.parametrize(
    ("task", "name", "warnings"),
    [
        ("PaddleClas_api.cls", "ClsRunner", 1),
        ("PaddleSeg_api.seg", "SegRunner", 0),
        ("PaddleOCR_api.text_rec", "TextRecRunner", 0),
    ],
)
def test_a_trainer_with_no_guard_is_named(tmp_path, task, name, warnings):
    run = train(tmp_path, "", before_import="paddle_memsafe.enable()", runner={"task": task, "name": name})
    assert (run.status, run.err.count("warning: unprotected")) == (0, warnings), run.err
