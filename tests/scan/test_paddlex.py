"""PaddleX's training configs and pipeline files."""

import shlex
from pathlib import Path

import pytest

from paddle_memsafe import scan_dataset
from tests.support.images import claiming
from tests.support.reports import as_json, codes, only

PHOTO = (3000, 4000)
PIPELINE = """
pipeline_name: PP-StructureV3
SubModules:
  LayoutDetection: {module_name: layout_detection, model_name: PP-DocLayout-L}
SubPipelines:
  Tables:
    SubPipelines:
      OCR:
        SubModules:
          TextDetection: {module_name: text_detection, model_name: PP-OCRv5_mobile_det}
  GeneralOCR:
    SubModules:
      TextDetection: {module_name: text_detection, model_name: PP-OCRv5_server_det, %s}
"""


def scan(*words):
    return as_json("scan", "--budget", "8GiB", "--device", "gpu", *words)


def training(model):
    Path("x.yaml").write_text(f"Global: {{model: {model}, mode: check_dataset, dataset_dir: elsewhere}}")


def test_a_text_detector_is_priced_and_its_fix_works(ocr):
    labels = ocr({"a.jpg": PHOTO})
    for name in ("train.txt", "val.txt"):
        labels.with_name(name).write_bytes(labels.read_bytes())
    training("PP-OCRv5_server_det")
    words = ["-c", "x.yaml", "-o", "Global.dataset_dir=pages", "-o", "Train.batch_size=2"]
    fix = only(scan(*words), "input-too-large")["fix"]
    assert fix == f"paddle-memsafe run --set oversize=auto main.py {' '.join(words)} -o Global.mode=train"
    assert codes(scan(*shlex.split(fix))) == []
    assert codes(scan(*words, "-o", "Global.model=PP-OCRv5_mobile_det")) == []


@pytest.mark.parametrize(("model", "found"), [("MaskRCNN-ResNet50", ["paste-too-large"]), ("PicoDet-S", [])])
def test_masks_are_priced_only_for_a_mask_model(coco, model, found):
    labels = coco({"a.jpg": PHOTO})
    Path("data/img").rename("data/images")
    Path("data/annotations").mkdir()
    labels.rename("data/annotations/instance_val.json")
    training(model)
    assert codes(scan("-c", "x.yaml", "-o", "Global.dataset_dir=data", "--split", "eval")) == found


@pytest.mark.parametrize("model", ["DLinear", "PP-ShiTuV2_rec", "LaTeX_OCR_rec"])
def test_a_model_whose_data_is_not_read_is_refused(model):
    training(model)
    with pytest.raises(ValueError, match=rf"{model} is not.*scan --images elsewhere"):
        scan_dataset("x.yaml")


def test_a_pipeline_is_held_against_its_page_detector():
    Path("a.jpg").write_bytes(claiming(PHOTO))
    Path("p.yaml").write_text(PIPELINE % "limit_side_len: 736, limit_type: min")
    output = scan("-c", "p.yaml", "--images", ".")
    assert "SubPipelines.GeneralOCR.SubModules.TextDetection" in only(output, "input-too-large")["fix"]
    assert "PP-DocLayout-L" in output["verdict"]
    Path("p.yaml").write_text(PIPELINE % "limit_side_len: 1920, limit_type: max")
    assert codes(scan("-c", "p.yaml", "--images", ".")) == []
    with pytest.raises(ValueError, match="--images DIR"):
        scan_dataset("p.yaml")
