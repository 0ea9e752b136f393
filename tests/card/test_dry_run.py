"""`dry-run` on a simulated card."""

import json
import re

import pytest

from paddle_memsafe.sizes import MIB, parse_bytes
from tests.support import det_project, ocr_project
from tests.support.process import CLI, SUPPORT, python
from tests.support.shapes import write_shapes

pytestmark = [pytest.mark.card, pytest.mark.slow]


def test_the_largest_batch_on_a_plug_in_device_trains_and_the_next_does_not(tmp_path):
    """The budget is more than the card has. The script leaves Paddle on the plug-in, under the plug-in's own name."""
    ocr_project.write_config(tmp_path, train=[(64, 160)] * 24, Global={"epoch_num": 1, "eval_batch_step": [0, 99]})
    (tmp_path / "tool.py").write_text(
        "import runpy, paddle\n"
        "stock = paddle.set_device\n"
        "paddle.set_device = lambda name: stock('simcard')\n"
        f"runpy.run_path({str(ocr_project.TOOL)!r}, run_name='__main__')\n"
    )

    def run(batch, *launcher):
        words = ["tool.py", "train", "-c", "job.yml", "-o", f"Train.loader.batch_size_per_card={batch}"]
        return python(*launcher, *words, cwd=tmp_path, card=60 * MIB, env={"SIMCARD_AS_IS": "1"})

    measured = run(20, *CLI, "dry-run", "--json", "-", "--budget", "1GiB", "--set", "offload=off")
    assert measured.status == 1, measured.err[-3000:]
    output = json.loads(measured.out)
    largest = output["train"]["largest_batch_size"]
    assert 54 * MIB < output["budget"] < 60 * MIB
    assert (output["failure"], output["eval"] is None) == (None, False)
    assert run(largest).status == 0
    assert "memory on simcard:0" in run(int(largest / 0.85) + 1).err


def test_a_batch_that_fits_only_by_offloading_is_no_error_and_trains(tmp_path):
    write_shapes(tmp_path / "data/train", [(64, 96)] * 8)
    options = ["-o", "use_gpu=true", "epoch=1", "TrainReader.batch_size=8"]
    words = [det_project.TOOL, "train", "-c", SUPPORT / "tiny_mask_rcnn.yml", *options]
    measured = python(*CLI, "dry-run", "--json", "-", *words, cwd=tmp_path, card=36 * MIB)
    assert measured.status == 0, measured.out + measured.err[-3000:]
    output = json.loads(measured.out)
    train = output["train"]
    assert train["largest_batch_size"] < train["largest_batch_size_offloaded"] == 8
    assert train["offloading"]["step"]["moved"] > 0
    assert output["verdict"].startswith("It fits by offloading")
    assert python(*CLI, "run", *words, cwd=tmp_path, card=36 * MIB).status == 0


def test_the_launchers_card_is_measured_and_the_optimizer_has_its_true_share(tmp_path):
    write_shapes(tmp_path / "data/train", [(64, 96)] * 2)
    launcher = ["-m", "paddle.distributed.launch", "--gpus", "1,0"]
    words = [det_project.TOOL, "train", "-c", SUPPORT / "tiny_mask_rcnn.yml", "-o", "use_gpu=true"]
    run = python(*CLI, "dry-run", *launcher, *words, cwd=tmp_path, card=[400 * MIB, 60 * MIB])
    assert run.status == 0, run.err[-3000:]
    budget, weights, optimizer = (
        parse_bytes(re.search(rf"{name} +(\S+ .iB)", run.out)[1]) for name in ("Budget", "Weights", "Optimizer")
    )
    assert 54 * MIB < budget < 60 * MIB
    assert optimizer == pytest.approx(3 * weights, rel=0.05)  # gradients, and AdamW's two moments


def test_trials_with_recompute_do_not_repeat_the_line_of_settings(tmp_path):
    ocr_project.write_config(tmp_path, train=[(64, 192)] * 4, resize={"limit_side_len": 64}, net={"name": "GatedInk"})
    options = ["-o", "Global.use_gpu=true", "Train.loader.batch_size_per_card=4"]
    words = ["--set", "offload=off", ocr_project.TOOL, "train", "-c", "job.yml", *options]
    run = python(*CLI, "dry-run", *words, cwd=tmp_path, card=30 * MIB)
    assert ("with recompute" in run.err, run.err.count("active for")) == (True, 1), run.err
