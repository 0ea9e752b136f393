"""Three real failures, rebuilt on a small card. Stock fails there, and the protected run gives a large card's result."""

import json

import pytest

from paddle_memsafe.sizes import GIB, MIB
from tests.support import det_project, ocr_project
from tests.support.det_inprocess import assert_same_results
from tests.support.process import CLI, python
from tests.support.reports import as_json, only
from tests.support.shapes import write_shapes

pytestmark = [pytest.mark.card, pytest.mark.slow]
LARGE = 4 * GIB


def ran_out_on_the_card(run):
    return run.status == 1 and "memory on simcard:0" in run.err + run.out


def scan(folder, card, *options):
    return json.loads(python(*CLI, "scan", "--json", "-", "-c", "job.yml", *options, cwd=folder, card=card).out)


def test_masks_of_a_photo_at_the_first_evaluation(project, tmp_path):
    def train(card, protected):
        return det_project.run_tool(tmp_path, "train", "--eval", card=card, protected=protected)

    val, small = write_shapes(tmp_path / "val", [(128, 192), (480, 720)], seed=1), 300 * MIB
    few = {"dataset_dir": str(project / "data/train"), "sample_num": 4}
    det_project.write_config(
        project, tmp_path, val, TrainDataset=few, epoch=1, use_gpu=True, **det_project.HUNDRED_DETECTIONS
    )
    finding = only(scan(tmp_path, small), "paste-too-large")
    assert (finding["severity"], finding["sample"]) == ("error", str(val / "img/1.jpg"))
    failed = train(small, protected=False)
    assert (ran_out_on_the_card(failed), "paste_mask" in failed.err) == (True, True)
    stock, masks = train(LARGE, protected=False).result, json.loads((tmp_path / "out/mask.json").read_text())
    ours = train(small, protected=True).result
    assert (ours["weights"], ours["mask_ap"]) == (stock["weights"], stock["mask_ap"])
    assert_same_results(json.loads((tmp_path / "out/mask.json").read_text()), masks)
    assert stock["mask_ap"] > 0.2


def test_a_photo_among_the_pages_of_a_text_detector(tmp_path):
    def train(card, protected):
        return ocr_project.run_tool(tmp_path, "train", card=card, protected=protected)

    small = 500 * MIB
    ocr_project.write_config(tmp_path, [(736, 736), (1280, 1696)], Global={"use_gpu": True})
    worst = scan(tmp_path, small)["findings"][0]
    assert (worst["code"], worst["severity"], worst["sample"]) == ("input-too-large", "error", f"{tmp_path}/val/1.png")
    assert ran_out_on_the_card(train(small, protected=False))
    stock, ours = train(LARGE, protected=False).result, train(small, protected=True)
    assert (ours.result["digest"], stock["hmean"] > 0.9) == (stock["digest"], True)
    assert "2 exact (1 in bands)" in ours.out


KEEPS_ITS_GRAPHS = """
import hashlib, json, paddle, paddle_memsafe
class Head(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.score, self.statistics = paddle.nn.Linear(64, 1), []
    def get_targets(self, points):
        self.statistics.append((points * self.score(points)).exp().mean())
        return points.sum(axis=1, keepdim=True)
    def forward(self, points):
        return (self.score(points) - self.get_targets(points)).square().mean()
paddle.seed(0)
head = Head()
optimizer = paddle.optimizer.SGD(0.01, parameters=head.parameters())
with paddle_memsafe.watch() as run:
    for _ in range(400):
        run.step()
        head(paddle.rand([2048, 64])).backward()
        optimizer.step()
        optimizer.clear_grad()
print("RESULT", json.dumps(hashlib.sha256(head.score.weight.numpy()).hexdigest()))
"""


def test_targets_that_keep_their_graphs(tmp_path):
    (tmp_path / "train.py").write_text(KEEPS_ITS_GRAPHS)
    small = 300 * MIB
    assert ran_out_on_the_card(python(*CLI, "run", "--set", "offload=off", "train.py", cwd=tmp_path, card=small))
    report = as_json("report", tmp_path / "memsafe")
    leak, failure = only(report, "leak"), only(report, "oom")
    assert (leak["place"], leak["holder"], failure["cause"]) == ("GPU", "head.statistics[...]", "leak")
    cured = python(*CLI, "run", "--set", "no_grad=head.get_targets", "train.py", cwd=tmp_path, card=small)
    assert cured.result == python(*CLI, "run", "--set", "enable=false", "train.py", cwd=tmp_path, card=LARGE).result
