"""The real trainers, leaking, killed and asked to stop, under `run --restarts`."""

import pickle

import pytest

from paddle_memsafe.sizes import GIB
from tests.support import det_project, ocr_project
from tests.support.process import CLI, python
from tests.support.reports import as_json
from tests.support.shapes import write_shapes

pytestmark = [pytest.mark.trainer, pytest.mark.slow]

KILLED_WHILE_SAVING = """
import os, det_tool, paddle
stock = paddle.save
def save(state, path):
    if path.endswith("/1.pdopt") and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    stock(state, path)
paddle.save = save
det_tool.KeptMetric.get_results = lambda self: {"bbox": [0.1 if os.path.exists("killed") else 0.5]}
det_tool.main()
"""
# Its first evaluation is its best. It is killed with the second epoch's `latest` half written.
OCR_KILLED_WHILE_SAVING = """
import os, ocr_parts, ocr_tool, paddle
stock, saved = paddle.save, []
def save(state, path):
    saved.append(os.path.basename(path))
    if saved.count("latest.pdparams") == 2 and not os.path.exists("killed"):
        open(path, "w").close(), open("killed", "w").close()
        os.kill(os.getpid(), 9)
    stock(state, path)
paddle.save = save
ocr_parts.Hmean.main_indicator = "acc"
ocr_parts.Hmean.get_metric = lambda self: {"acc": 0.1 if saved or os.path.exists("killed") else 0.5}
ocr_tool.main()
"""
FAILS_AFTER_ITS_BEST = """
import itertools, os, {tool}
from {module} import {layer} as Layer
stock, steps, is_resumed = Layer.forward, itertools.count(1), os.path.exists("failed")
def forward(self, *args, **kwargs):
    if self.training and next(steps) == 3 and not is_resumed:
        open("failed", "w").close()
        raise MemoryError
    return stock(self, *args, **kwargs)
Layer.forward, score = forward, 0.1 if is_resumed else 0.5
{scoring}
{tool}.main()
"""
DET_FAILS_AFTER_ITS_BEST = FAILS_AFTER_ITS_BEST.format(
    tool="det_tool",
    module="ppdet.modeling",
    layer="FPN",
    scoring="det_tool.KeptMetric.get_results = lambda self: {'bbox': [score]}",
)
OCR_FAILS_AFTER_ITS_BEST = FAILS_AFTER_ITS_BEST.format(
    tool="ocr_tool",
    module="ocr_parts",
    layer="InkDetector",
    scoring="from ocr_parts import Hmean; Hmean.main_indicator, Hmean.get_metric = 'acc', lambda self: {'acc': score}",
)
OCR_STEPS = """
import itertools, os, resource, psutil, ocr_parts, ocr_tool
stock, steps, held = ocr_parts.InkDetector.forward, itertools.count(1), []
def forward(self, *args, **kwargs):
    step = next(steps)
    {}
    return stock(self, *args, **kwargs)
ocr_parts.InkDetector.forward = forward
ocr_tool.main()
"""
LEAKS_FOR_300_STEPS = """if step == 2:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (600 << 20),) * 2)
    held.append(b"x" * (2 << 20))
    bytes(32 << 20)"""


def run(folder, script, *args):
    (folder / "s.py").write_text(script)
    return python(*CLI, "run", "--restarts=2", "s.py", "train", "-c", "job.yml", *args, cwd=folder, cap=3 * GIB)


def write_detection_project(folder):
    write_shapes(folder / "data/train", [(64, 96)] * 4)
    write_shapes(folder / "data/val", [(64, 96)])
    (folder / "model.yml").write_text((det_project.SUPPORT / "tiny_mask_rcnn.yml").read_text())
    det_project.write_config(folder, folder, weights="", snapshot_epoch=1, use_ema=True)


def test_a_killed_training_finishes(tmp_path):
    write_detection_project(tmp_path)
    ended = run(tmp_path, KILLED_WHILE_SAVING, "--eval", "-o", "epoch=4")
    assert pickle.loads((tmp_path / "out/job/best_model.pdopt").read_bytes())["last_epoch"] == 1
    assert ended.result["steps"] == 4 * 2
    assert "job/0, after 1 finished epoch" in ended.err
    report = as_json("report", tmp_path / "out")
    assert [attempt["state"] for attempt in report["attempts"]] == ["killed", "finished"]
    python(*CLI, "report", "out", "--html", "page.html", cwd=tmp_path)
    assert "Host memory, attempt 1" in (tmp_path / "page.html").read_text()


def test_a_kill_in_a_save_costs_neither_the_last_checkpoint_nor_the_best_model(tmp_path):
    ocr_project.write_config(tmp_path, Global={"eval_batch_step": [0, 2]})
    ended = run(tmp_path, OCR_KILLED_WHILE_SAVING)
    assert ended.status == 0, ended.err
    assert "out/latest, after 1 finished epoch" in ended.err
    assert "save model in out/latest" in ended.out
    best = pickle.loads((tmp_path / "out/best_accuracy.states").read_bytes())
    assert (best["epoch"], best["best_model_dict"]["acc"]) == (1, 0.5)


def test_a_leaking_training_finishes(tmp_path):
    lengths = {"epoch_num": 20, "eval_batch_step": [0, 9999], "print_batch_step": 99}
    ocr_project.write_config(tmp_path, train=[(64, 192)] * 40, net={"name": "InkDetector", "width": 2}, Global=lengths)
    users = tmp_path / "out/memsafe_rescue.pdparams"
    users.parent.mkdir()
    users.write_text("the user's")
    ended = run(tmp_path, OCR_STEPS.format(LEAKS_FOR_300_STEPS))
    assert ended.status == 0, ended.err
    for words in (
        "a leak has nearly filled",
        "memory ran out, but the training was saved",
        "Restart 1 of 2",
        "run --restarts 2 s.py",
    ):
        assert words in ended.err
    assert ("epoch: [20/20]" in ended.out, users.read_text()) == (True, "the user's")


def test_a_recogniser_that_is_resumed_by_hand_keeps_its_best_model(tmp_path):
    ocr_project.write_config(tmp_path, Global={"eval_batch_step": [0, 2]})
    (tmp_path / "s.py").write_text(OCR_FAILS_AFTER_ITS_BEST)
    words = [*CLI, "run", "s.py", "train", "-c", "job.yml"]
    assert "the training was saved" in python(*words, cwd=tmp_path).err
    ended = python(*words, "-o", "Global.checkpoints=out/memsafe_rescue", cwd=tmp_path)
    assert (ended.status, "cur metric, acc: 0.1" in ended.out) == (0, True), ended.err
    assert pickle.loads((tmp_path / "out/best_accuracy.states").read_bytes())["best_model_dict"]["acc"] == 0.5


def test_a_detector_that_is_resumed_by_hand_keeps_its_best_model(tmp_path):
    write_detection_project(tmp_path)
    (tmp_path / "s.py").write_text(DET_FAILS_AFTER_ITS_BEST)
    words = [*CLI, "run", "s.py", "train", "-c", "job.yml", "--eval", "-o", "epoch=2"]
    assert "the training was saved" in python(*words, cwd=tmp_path).err
    assert python(*words, "--resume=out/job/memsafe_rescue", cwd=tmp_path).result["steps"] == 4
    assert pickle.loads((tmp_path / "out/job/best_model.pdopt").read_bytes())["last_epoch"] == 1


def test_sigterm_saves_and_is_not_restarted(tmp_path):
    ocr_project.write_config(tmp_path)
    ended = run(tmp_path, OCR_STEPS.format("step == 1 and os.kill(os.getpid(), 15)"))
    assert (ended.status, "Restart" in ended.err) == (137, False), ended.err  # stock answers with SIGKILL
    states = pickle.loads((tmp_path / "out/memsafe_rescue.states").read_bytes())
    assert (states["epoch"], states["global_step"]) == (0, 1)
