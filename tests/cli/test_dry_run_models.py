"""`dry-run` on models that are no plain detectors, and on runs that fail part of the way."""

import json
import re
import shlex

import numpy as np
import pytest

from paddle_memsafe.integrations.shared.dry_run.steps import as_tensors
from paddle_memsafe.sizes import GIB, MIB
from tests.support import det_project, dry_run_models
from tests.support.process import CLI, python
from tests.support.reports import only

pytestmark = pytest.mark.trainer


def dry_run(folder, *words, status):
    run = python(*CLI, "dry-run", "--json", "-", *words, cwd=folder, cap=4 * GIB)
    assert (run.status, "Traceback" in run.err) == (status, False), run.err[-3000:]
    return json.loads(run.out), run


@pytest.mark.slow
def test_yolox_is_measured_at_its_largest_size_and_the_fix_scales_its_rate(tmp_path):
    dry_run_models.write_yolox(tmp_path)
    options = ["TrainReader.batch_size=100", "LearningRate.base_lr=0.0001", "TrainDataset.repeat=25"]
    output, run = dry_run(tmp_path, "--budget", "80MiB", "tool.py", "train", "-c", "job.yml", "-o", *options, status=1)
    assert set(re.findall(r"BACKBONE (\d+) (\d+)", run.err)) == {("192", "288")}
    assert len(set(re.findall(r"WEIGHTS (\S+)", run.err))) == 1  # a ruined model would make evaluation look cheap

    largest, fix = output["train"]["largest_batch_size"], shlex.split(only(output, "batch-too-large")["fix"])
    assert 1 <= largest < 10
    assert fix[fix.index("-o") + 1 :] == [
        "TrainDataset.repeat=25",
        f"TrainReader.batch_size={largest}",
        f"LearningRate.base_lr={largest}.0e-06",  # YAML would read 1e-06 as text
    ]


def test_a_keypoint_model_is_measured_with_a_line_for_each_step(tmp_path):
    dry_run_models.write_keypoints(tmp_path)
    output, run = dry_run(tmp_path, det_project.TOOL, "train", "--eval", "-c", "job.yml", status=0)
    (_, one), (_, two) = output["train"]["points"][:2]
    assert two - one > 4 * 64 * 64 * 48  # the first convolution's output, for one person
    assert (output["eval"]["sample"], output["eval"]["measured"]) == ("data/img/0.jpg", True)
    begun = [line for line in run.said if "dry-run:" in line and not line.endswith(" s")]
    assert len(begun) == len(set(begun))
    assert sum("a batch of 1" in line for line in begun) == 1


@pytest.mark.parametrize(
    "architecture",
    [{"model_type": "rec", "algorithm": "RobustScanner"}, {"model_type": "table", "algorithm": "SLANet"}],
)
def test_a_model_with_extra_inputs_is_evaluated_as_the_trainer_does(tmp_path, architecture):
    dry_run_models.write_ocr(tmp_path, "data[0]", **architecture)
    output, run = dry_run(tmp_path, "--budget", "110MiB", "tool.py", "train", "-c", "job.yml", status=1)
    finding = only(output, "input-too-large")
    assert finding["bytes"] == pytest.approx(4 * 524 * 256 * 256, rel=0.1)
    assert finding["fix"].endswith("job.yml -o Eval.loader.batch_size_per_card=3")  # oversize=auto would do nothing
    assert not re.search(r"every \d+ iterations|eval model", run.err)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [("self.training or {}['mine']", "KeyError: 'mine'"), ("self.training or os.kill(os.getpid(), 9)", "SIGKILL")],
    ids=["an error", "a kill"],
)
def test_training_figures_outlive_a_failed_evaluation(tmp_path, statement, reason):
    dry_run_models.write_ocr(tmp_path, statement)
    output, _ = dry_run(tmp_path, "tool.py", "train", "-c", "job.yml", status=2)
    assert output["train"]["measured"]
    assert output["train"]["peak"] > 2 * 256 * 128 * 256 > MIB  # two pages through 64 channels
    assert (output["eval"], output["not_examined"]) == (None, ["evaluation"])
    assert output["verdict"].startswith("The dry run could not finish")
    assert reason in only(output, "unsupported")["message"]


def test_a_collated_tuple_reaches_the_model_as_a_loader_hands_it_out():
    import paddle

    def collate(samples):
        return np.zeros((1, 3), "float32"), np.ones(1, "int64")

    real = next(iter(paddle.io.DataLoader([0], collate_fn=collate)))
    ours = as_tensors(collate([0]))
    assert (type(ours), [part.shape for part in ours]) == (type(real), [part.shape for part in real])
