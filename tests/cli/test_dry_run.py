"""`dry-run` on the real trainers, and on scripts that it cannot measure."""

import json
import re
import shlex

import pytest

from paddle_memsafe.sizes import GIB, MIB, parse_bytes
from tests.support import det_project, ocr_project
from tests.support.process import CLI, python
from tests.support.reports import as_json, only
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.trainer


def dry_run(folder, *words, flags=(), cap=4 * GIB):
    run = python(*CLI, "dry-run", "--json", "-", *flags, *words, cwd=folder, cap=cap)
    assert run.status in (0, 1), run.err[-3000:]
    return {**json.loads(run.out), "status": run.status}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_the_predicted_peak_and_the_suggested_batch_of_a_text_detector(tmp_path):
    pages = [(128, 256)] * 64  # enough batches to fill the loader's queue, which the prediction counts
    ocr_project.write_config(
        tmp_path, val=[(192, 256)], train=pages, resize={"limit_side_len": 64}, Optimizer={"lr": {"values": [8, 0.8]}}
    )
    options = ["Global.epoch_num=1", "Train.loader.batch_size_per_card=8"]
    words = [ocr_project.TOOL, "train", "-c", "job.yml", "-o", *options]
    before = files_in(tmp_path)
    output = dry_run(tmp_path, *words, flags=["--budget", "150MiB"])
    assert files_in(tmp_path) == before
    largest, finding = output["train"]["largest_batch_size"], only(output, "batch-too-large")
    assert (output["status"], output["train"]["batch_size"], finding["sample"]) == (1, 8, None)
    rates = f"Optimizer.lr.values=[{largest}.0, 0.{largest}]"
    assert finding["options"] == [f"Train.loader.batch_size_per_card={largest}", rates]
    assert shlex.split(finding["fix"])[-4:] == ["-o", "Global.epoch_num=1", *finding["options"]]

    assert python(*CLI, *shlex.split(finding["fix"])[1:], cwd=tmp_path, cap=4 * GIB).status == 0
    real = as_json("report", tmp_path / "out")["ranks"][0]["peaks"]["cpu"]
    assert real <= 150 * MIB < real * (largest + 1) / largest * 1.05
    assert 0.95 < output["train"]["peak"] / (real * 8 / largest) < 1.15


def test_the_batch_is_not_counted_as_the_optimizers_state(tmp_path):
    ocr_project.write_config(tmp_path, train=[(256, 512)] * 2, Global={"epoch_num": 1})
    run = python(*CLI, "dry-run", ocr_project.TOOL, "train", "-c", "job.yml", cwd=tmp_path, cap=4 * GIB)
    optimizer = re.search(r"Optimizer +(.+?) \(measured", run.out)[1]
    assert parse_bytes(optimizer) < MIB  # the model has a few hundred weights, and one sample is 3.5 MiB


@pytest.mark.parametrize(("mode", "severity"), [("off", "error"), ("auto", "warning")])
def test_a_photo_that_a_text_detector_cannot_evaluate(tmp_path, mode, severity):
    """Its bands do not fit either, by the figures that `scan` has for a network that it does not know."""
    ocr_project.write_config(
        tmp_path, val=[(300, 400), ocr_project.PHONE_PHOTO, (300, 400)], memsafe={"oversize": mode}
    )
    output = dry_run(tmp_path, ocr_project.TOOL, "train", "-c", "job.yml", flags=["--budget", "1GiB"])
    finding = only(output, "input-too-large")
    assert (finding["severity"], finding["sample"]) == (severity, str(tmp_path / "val/1.png"))
    assert finding["bytes"] == pytest.approx(524 * 3136 * 4224, rel=0.1)
    assert output["status"] == (severity == "error")
    scanned = as_json("scan", "-c", tmp_path / "job.yml", "--budget", "1GiB")["findings"]
    (same,) = (other for other in scanned if other["sample"] == finding["sample"])
    assert same["severity"] == severity
    if mode == "auto":
        assert finding["fix"] == same["fix"]
        assert output["verdict"].startswith("It fits only with an evaluation that is not exact.")


@pytest.mark.parametrize("paste", ["off", "rle"])
@pytest.mark.slow
def test_masks_pasted_on_a_photo(project, tmp_path, paste):
    photos = write_shapes(tmp_path / "val", [(128, 192), det_project.PHOTO], seed=1)
    det_project.write_config(project, tmp_path, photos, RPNHead=det_project.HUNDRED_DETECTIONS["RPNHead"], worker_num=1)
    words = [det_project.TOOL, "train", "--eval", "-c", "job.yml"]
    output = dry_run(tmp_path, *words, flags=["--set", f"paste={paste}", "--html", "page.html"])
    assert "batch size" in (tmp_path / "page.html").read_text()
    assert not (tmp_path / "out").exists()
    if paste == "rle":
        assert (output["status"], output["findings"], output["eval"]["peak"] < GIB) == (0, [], True)
    else:
        finding = only(output, "paste-too-large")
        assert (output["eval"]["sample"], "--set paste=rle" in finding["fix"]) == (str(photos / "img/1.jpg"), True)
        assert finding["bytes"] == pytest.approx(100 * 80 * 2848 * 4288, rel=0.15)


@pytest.mark.slow
def test_the_batches_of_the_trainers_own_loader_are_not_counted(project, tmp_path):
    det_project.write_config(project, tmp_path, write_shapes(tmp_path / "val", [(128, 192)]))
    words = [det_project.TOOL, "train", "-c", "job.yml", "-o"]
    peaks = [dry_run(tmp_path, *words, f"TrainReader.batch_size={size}")["train"]["points"][0][1] for size in (1, 8)]
    assert peaks[1] == pytest.approx(peaks[0], abs=MIB)


OWN_LOOP = """import paddle
net = paddle.nn.Linear(1, 1)
optimizer = paddle.optimizer.Adam(parameters=net.parameters())
net(paddle.ones([1])).backward()
optimizer.step()
open("trained", "w")"""


@pytest.mark.parametrize(
    ("code", "message"),
    [("pass", "started no PaddleDetection"), ("raise KeyError('mine')", "KeyError: 'mine'"), (OWN_LOOP, "is stopped")],
    ids=["no trainer", "its own error", "its own loop"],
)
def test_a_script_that_cannot_be_measured(tmp_path, code, message):
    (tmp_path / "s.py").write_text(code)
    run = python(*CLI, "dry-run", "s.py", cwd=tmp_path, cap=3 * GIB)
    assert (run.status, message in run.err, [path.name for path in tmp_path.iterdir()]) == (2, True, ["s.py"])
