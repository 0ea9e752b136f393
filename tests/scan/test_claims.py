"""A scan names the model as users do, says what each figure stands for, and repeats the user's whole command."""

import shlex

import pytest

from paddle_memsafe.cli import main
from paddle_memsafe.sizes import GIB
from tests.support import ocr_project
from tests.support.reports import as_json, only

PHOTO = (3120, 4208)
LAUNCHER = "-m paddle.distributed.launch --gpus 0,1"


def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    main(["scan", "-c", "job.yml", "--budget", "8GiB"])
    return {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}


def test_label_assignment_is_not_called_the_peak_of_training(coco, capsys, monkeypatch):
    coco({"a.jpg": (800, 1333)}, boxes={"a.jpg": 6})
    line = shown(capsys, monkeypatch)["Train"]
    assert ("peak" in line, line.rstrip().endswith("for label assignment alone")) == (False, True)
    output = as_json("scan", "-c", "job.yml")
    assert [split["peak_of"] for split in output["splits"]] == ["matching", "paste"]
    assert "priced as ResNet-50 with FPN" in output["verdict"]


@pytest.mark.parametrize(
    ("architecture", "parts", "name"),
    [
        ("YOLOv3", "{neck: CustomCSPPAN, yolo_head: PPYOLOEHead}", "PP-YOLOE"),
        ("YOLOv3", "{neck: YOLOv3FPN, yolo_head: YOLOv3Head}", "YOLOv3"),
        ("DETR", "{transformer: RTDETRTransformer}", "RT-DETR"),
    ],
)
def test_the_models_name(coco, capsys, monkeypatch, architecture, parts, name):
    coco({"a.jpg": (48, 64)}, extra=f"architecture: {architecture}\n{architecture}: {parts}")
    assert shown(capsys, monkeypatch)["Model"].rstrip().endswith(f"PaddleDetection, {name}")


def test_yolox_assigns_labels_at_the_largest_size_that_it_draws(coco):
    model = "YOLOX: {head: YOLOXHead, input_size: [64, 96], size_range: [2, 8]}\nYOLOXHead: {assigner: SimOTAAssigner}"
    coco({"a.jpg": (64, 96)}, boxes={"a.jpg": 10}, extra=f"architecture: YOLOX\n{model}")
    anchors = sum(256 * 384 // stride**2 for stride in (8, 16, 32))
    assert as_json("scan", "-c", "job.yml")["splits"][0]["peak"] == 41 * 10 * anchors


def fix_after(start):
    words = [*shlex.split(start), "tools/train.py", "-c", "job.yml", "-o", "Global.epoch_num=7"]
    return only(as_json("scan", "--budget", "8GiB", "--device", "cpu", *words), "input-too-large")["fix"]


@pytest.mark.parametrize(
    ("start", "fixed_start"),
    [
        (f"CUDA_VISIBLE_DEVICES=2,3 python3 {LAUNCHER}", f"CUDA_VISIBLE_DEVICES=2,3 paddle-memsafe run {LAUNCHER}"),
        (
            "paddle-memsafe run --set oversize=off --set monitor=false",
            "paddle-memsafe run --set oversize=auto --set monitor=false",
        ),
    ],
)
def test_a_fix_keeps_what_stands_before_the_script(ocr, start, fixed_start):
    ocr({"a.jpg": PHOTO})
    assert fix_after(start) == f"{fixed_start} tools/train.py -c job.yml -o Global.epoch_num=7 memsafe.oversize=auto"


def test_a_command_that_is_already_protected_is_not_offered_protection(ocr):
    ocr({"a.jpg": PHOTO})
    words = ["paddle-memsafe", "run", "tools/train.py", "-c", "job.yml"]
    assert as_json("scan", "--budget", "8GiB", "--device", "cpu", *words)["findings"] == []


@pytest.mark.trainer
def test_preflights_commands_keep_the_settings_and_the_options(tmp_path):
    ocr_project.write_config(tmp_path, val=[(64, 1024)])
    settings = ["oversize=off", "preflight=error", "budget=1GiB"]
    run = ocr_project.run_tool(tmp_path, "train", "-o", "Global.epoch_num=1", settings=settings, cap=3 * GIB)
    assert "paddle-memsafe run --set oversize=auto --set preflight=error --set budget=1GiB " in run.err
    assert "paddle-memsafe scan -c job.yml -o Global.epoch_num=1 lists them" in run.err
