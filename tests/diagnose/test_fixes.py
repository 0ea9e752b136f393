"""The commands that a post-mortem or `explain` prints are pasted into a shell, and cure the real trainer.

Each failing command has an `-o` that moves its output to `mine/`. A fix that lost it would leave no record there.
"""

import json
import re
import shlex

import pytest

from paddle_memsafe.sizes import GIB
from tests.support import det_project, ocr_project
from tests.support.logs import BY_CAUSE, EVAL, gpu_error, ppdet_steps, trace
from tests.support.process import CLI, python
from tests.support.reports import as_json, lines, only
from tests.support.shapes import write_shapes

DET_OPTIONS = "-o save_dir=mine"
OCR_OPTIONS = "-o Global.save_model_dir=mine"


def write_tools(folder, tool):
    """`tools/train.py` and `tools/eval.py`, as in a checkout."""
    (folder / "tools").mkdir()
    for mode in ("train", "eval"):
        (folder / f"tools/{mode}.py").write_text(f"import sys, {tool}\nsys.argv.insert(1, {mode!r})\n{tool}.main()")


def paste(folder, command):
    program, *words = shlex.split(command)
    assert program == "paddle-memsafe"
    run = python(*CLI, *words, cwd=folder, cap=3 * GIB, timeout=300)
    assert ((folder / "out/memsafe").exists(), "watching failed" in run.err) == (False, False)
    return run


def command_in(fix, name):
    """The `scan` or `run` command of a fix, with the reader's config filled in."""
    pattern = {"run": r"paddle-memsafe run .*", "scan": r"paddle-memsafe scan .*"}[name]
    return re.search(pattern, fix)[0].replace("CONFIG", "job.yml")


def live_fix(run):
    assert run.status == 1
    return re.search(r"error: oom.*\n  Fix: (.*)", run.err)[1]


def explained(folder, log):
    (folder / "log").write_text(log, encoding="utf-8")
    return only(as_json("explain", folder / "log"), "oom")


def savings(folder):
    """By guard, in the latest run."""
    return {use["guard"]: use["saved"] for use in as_json("report", folder / "mine")["ranks"][0]["guards"]}


def fails_then_works(folder, command, cause):
    """Run a command that fails, then the fix that both the post-mortem and `explain` give. Returns the second run."""
    failed = paste(folder, command)
    from_log = explained(folder, f"$ {command}\n{failed.out}{failed.err}")
    assert (only(as_json("report", folder / "mine"), "oom")["cause"], from_log["cause"]) == (cause, cause)
    assert savings(folder).keys() <= {"assigned"}
    cure = command_in(live_fix(failed), "run")
    assert command_in(from_log["fix"], "run") == cure
    return paste(folder, cure)


@pytest.mark.trainer
@pytest.mark.slow
def test_paste_rle_in_a_validation(project, tmp_path):
    photos = write_shapes(tmp_path / "val", [det_project.PHOTO], seed=1)
    options = {"TrainDataset": {"sample_num": 2}, "epoch": 1, **det_project.HUNDRED_DETECTIONS}
    write_tools(det_project.write_config(project, tmp_path, photos, **options), "det_tool")
    command = f"paddle-memsafe run --set paste=off tools/train.py -c job.yml {DET_OPTIONS} --eval"
    assert fails_then_works(tmp_path, command, "mask-paste").result["mask_ap"] > 0.2
    assert savings(tmp_path)["pasted"] == pytest.approx(91 * GIB, rel=0.02)


@pytest.mark.trainer
@pytest.mark.slow
def test_targets_bounded_for_a_crowded_photo(project, tmp_path):
    crowded = write_shapes(tmp_path / "train", [det_project.PHOTO])
    labels = json.loads((crowded / "ann.json").read_text())
    labels["annotations"] = [{**labels["annotations"][0], "id": number + 1} for number in range(100)]
    (crowded / "ann.json").write_text(json.dumps(labels))
    resize = {"Resize": {"target_size": [64, 96], "keep_ratio": True}}
    transforms = [{"Decode": {}}, {"Poly2Mask": {}}, resize, {"NormalizeImage": {}}, {"Permute": {}}]
    options = {"TrainDataset": {"dataset_dir": str(crowded)}, "epoch": 1, "memsafe": {"targets": "off"}}
    reader = {"sample_transforms": transforms, "batch_size": 1}
    options["worker_num"] = 1  # with none, an error in loading hangs the stock trainer
    write_tools(det_project.write_config(project, tmp_path, TrainReader=reader, **options), "det_tool")
    command = f"paddle-memsafe run tools/train.py -c job.yml {DET_OPTIONS}"
    assert fails_then_works(tmp_path, command, "dense-ground-truth").status == 0
    assert savings(tmp_path)["truth-masks"] > GIB


@pytest.mark.trainer
@pytest.mark.slow
def test_oversize_tile(tmp_path):
    ocr_project.write_config(tmp_path, [(1280, 1280)], net={"name": "InkDetector", "width": 256})
    write_tools(tmp_path, "ocr_tool")
    command = f"paddle-memsafe run --set oversize=off tools/eval.py -c job.yml {OCR_OPTIONS}"
    assert fails_then_works(tmp_path, command, "input-too-large").result["hmean"] == 1
    assert savings(tmp_path)["banded"] > GIB / 2  # 3.1 GiB for the whole page, less the budget
    assert "ran in bands, which is exact; saved an estimated" in paste(tmp_path, "paddle-memsafe report mine").out


@pytest.mark.trainer
@pytest.mark.slow
def test_the_two_refusals_of_the_oversize_guard(tmp_path):
    write_tools(ocr_project.write_config(tmp_path), "ocr_tool")
    run = paste(
        tmp_path, f"paddle-memsafe run --set oversize=error --set budget=1MiB tools/eval.py -c job.yml {OCR_OPTIONS}"
    )
    finding = only(as_json("report", tmp_path / "mine"), "oom")
    assert (finding["device"], finding["bytes"] > 1 << 20) == ("cpu", True)
    for setting in ("oversize=auto", "budget=auto"):
        assert setting in live_fix(run)
        run = paste(tmp_path, command_in(live_fix(run), "run"))
    assert run.result["hmean"] > 0.5


@pytest.mark.trainer
@pytest.mark.slow
def test_scan_and_targets_bounded_for_a_far_polygon(tmp_path):
    write_tools(ocr_project.write_config(tmp_path, Global={"eval_batch_step": [0, 1000], "epoch_num": 1}), "ocr_tool")
    labels = (tmp_path / "train/labels.txt").read_text().splitlines()
    labels[0] = "0.png\t" + json.dumps(ocr_project.label([ocr_project.rectangle(9, 9, 30000, 30000)]))
    (tmp_path / "train/labels.txt").write_text("\n".join(labels))
    stock = python("tools/train.py", "-c", "job.yml", *OCR_OPTIONS.split(), cwd=tmp_path, cap=3 * GIB)
    fix = explained(tmp_path, f"python tools/train.py -c job.yml {OCR_OPTIONS}\n{stock.out}{stock.err}")["fix"]
    assert re.search(r"polygon-too-large\n.*0\.png", paste(tmp_path, command_in(fix, "scan")).out)
    cured = paste(tmp_path, command_in(fix, "run"))
    assert (cured.status, "MemoryError" in cured.out + cured.err) == (0, False)
    assert savings(tmp_path)["border-map"] > 10 * GIB


def choices_of(run):
    """The commands of a live post-mortem, by the words before each."""
    assert run.status == 1
    fix = run.err.partition("error: oom")[2].partition("Fix: ")[2]
    return dict(re.findall(r"(\S[^\n]*): (paddle-memsafe run .*)", fix))


@pytest.mark.trainer
@pytest.mark.slow
def test_recompute_and_a_smaller_batch_in_paddledetection(project, tmp_path):
    images = write_shapes(tmp_path / "train", [(256, 256)] * 8)
    options = {"architecture": "Wide", "weights": "", "TrainDataset": {"dataset_dir": str(images)}}
    write_tools(det_project.write_config(project, tmp_path, **options), "det_wide")
    words = f"tools/train.py -c job.yml {DET_OPTIONS} TrainReader.batch_size=8 epoch=1"
    choices = choices_of(paste(tmp_path, f"paddle-memsafe run {words}"))
    assert list(choices) == ["To keep a batch of 8, with the same weights", "Try a batch of 4"]
    assert [paste(tmp_path, command).result["steps"] for command in choices.values()] == [1, 2]


@pytest.mark.trainer
@pytest.mark.slow
def test_a_smaller_batch_in_paddleocr_switched_on_from_python(tmp_path):
    net, once = {"name": "InkDetector", "width": 256}, {"eval_batch_step": [0, 1000]}
    write_tools(ocr_project.write_config(tmp_path, train=[(384, 384)] * 8, net=net, Global=once), "ocr_tool")
    script = tmp_path / "tools/train.py"
    script.write_text(f"import paddle_memsafe\npaddle_memsafe.enable()\n{script.read_text()}")
    words = f"tools/train.py -c job.yml {OCR_OPTIONS} Train.loader.batch_size_per_card=8 Global.epoch_num=1"
    failed = python(*words.split(), cwd=tmp_path, cap=3 * GIB)
    cured = paste(tmp_path, choices_of(failed)["Try a batch of 4"])
    assert (cured.status, "epoch: [1/1]" in cured.out) == (0, True)


@pytest.mark.trainer
@pytest.mark.slow
def test_the_loader_options_of_a_kill_and_of_a_full_dev_shm(project, tmp_path):
    """Neither failure can be caused safely. The real trainer shows that it takes each option, beside the user's."""
    write_tools(det_project.write_config(project, tmp_path, TrainDataset={"sample_num": 2}, worker_num=4), "det_tool")
    typed = f"python tools/train.py -c job.yml {DET_OPTIONS} epoch=1\n"
    bus_error = typed + ppdet_steps(100) + "ERROR: Unexpected BUS error encountered in DataLoader worker.\n"
    (tmp_path / "log").write_text(bus_error)
    protected = command_in(as_json("explain", tmp_path / "log")["findings"][0]["fix"], "run")
    (tmp_path / "log").write_text(bus_error.replace(typed, f"{protected}\n"))
    assert as_json("explain", tmp_path / "log")["findings"][0]["fix"] == "Start the container with --shm-size=8g."
    (tmp_path / "log").write_text(f"{protected}\n{ppdet_steps(100)}Killed\n")
    checks = "\n".join(suspect["check"] for suspect in as_json("explain", tmp_path / "log")["findings"][0]["suspects"])
    both = command_in(checks, "run")
    assert both.endswith("epoch=1 worker_num=1")
    assert paste(tmp_path, both).result["steps"] == 1
    assert lines(tmp_path / "mine/memsafe", "setup")[-1]["config"]["workers"] == "1"


@pytest.mark.trainer
@pytest.mark.slow
def test_the_check_of_an_installation(tmp_path):
    program, *words = shlex.split(explained(tmp_path, BY_CAUSE["broken-install"])["fix"])
    assert program == "python"
    assert "PaddlePaddle works well" in python(*words, cwd=tmp_path, cap=3 * GIB).out


@pytest.mark.parametrize(
    ("line", "cause"),
    [("scores = F.sigmoid(logits)", "input-too-large"), ("masks = F.interpolate(", "mask-paste")],
)
def test_only_the_mask_step_of_detr_is_blamed_on_masks(tmp_path, line, cause):
    frames = trace(*EVAL, "ppdet/modeling/architectures/detr.py _forward")
    frames += (
        '    bbox, bbox_num, mask = self.post_process(\n  File "ppdet/modeling/post_process.py", line 5, in __call__\n'
    )
    log = f"{frames}    {line}\n{gpu_error('1.000000GB', '15.000000GB', '0.500000GB')}"
    assert explained(tmp_path, log)["cause"] == cause
