"""PaddleSeg's configs, lists and label images."""

import json
import shlex
from pathlib import Path

import pytest

from paddle_memsafe import scan_dataset
from paddle_memsafe.scan.config import Config
from paddle_memsafe.scan.resize import ResizeRule
from paddle_memsafe.scan.scanner import make_spec
from paddle_memsafe.trainers.paddleseg.frontend import load
from paddle_memsafe.trainers.paddleseg.frontend.transforms import TRANSFORMS
from tests.support.images import claiming
from tests.support.process import python
from tests.support.reports import as_json, codes, only

SMALL = (48, 64)
PHOTO = (3000, 4000)
DEEPLAB = {"type": "DeepLabV3P", "backbone": {"type": "ResNet50_vd"}}
SEGFORMER = {"type": "SegFormer", "backbone": {"type": "MixVisionTransformer_B0"}}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else claiming(content))


def project(size=SMALL, model=DEEPLAB, classes=3, dataset=(), **more):
    write({"d/a.jpg": size, "d/a.png": size, "d/val.txt": "a.jpg a.png\n"})
    val = {"type": "Dataset", "dataset_root": "d", "val_path": "d/val.txt", "mode": "val", "num_classes": classes}
    write({"job.yml": json.dumps({"model": model, "val_dataset": {**val, **dict(dataset)}, **more})})


def scan(*words, budget="8GiB"):
    return as_json("scan", "--budget", budget, *(words or ["--config", "job.yml"]))


def test_bad_pairs_are_named():
    project(dataset={"separator": "|"})
    lines = "a.jpg|a.png\na.jpg|turned.png\na.jpg|gone.png\ngone.jpg|a.png\na.jpg|text.png\na.jpg a.png\n"
    write({"d/val.txt": lines, "d/turned.png": SMALL[::-1], "d/text.png": "no image"})
    found = {finding["line"]: finding["code"] for finding in scan()["findings"]}
    assert found == {2: "size-mismatch", 3: "missing-file", 4: "missing-file", 5: "unreadable-image", 6: "bad-label"}


def test_stacked_labels_are_sound_only_with_multilabel():
    project()
    write({"d/a.png": (3 * 48, 64)})
    assert codes(scan()) == ["size-mismatch"]
    assert codes(scan("--config", "job.yml", "--use_multilabel")) == []


@pytest.mark.parametrize(
    ("kind", "image", "label", "lists"),
    [
        ("Cityscapes", "leftImg8bit/val/x/a_leftImg8bit.png", "gtFine/val/x/a_gtFine_labelTrainIds.png", {}),
        ("ADE20K", "images/validation/a.jpg", "annotations/validation/a.png", {}),
        ("CocoStuff", "images/val2017/a.jpg", "annotations/val2017/a.png", {}),
        ("OpticDiscSeg", "a.jpg", "a.png", {"s/val_list.txt": "a.jpg\ta.png"}),
        (
            "PascalVOC",
            "VOC2012/JPEGImages/a.jpg",
            "VOC2012/SegmentationClass/a.png",
            {"s/VOC2012/ImageSets/Segmentation/val.txt": "a\n"},
        ),
    ],
)
def test_stock_layouts(kind, image, label, lists):
    project(val_dataset={"type": kind, "dataset_root": "s", "mode": "val"})
    write({f"s/{image}": SMALL, f"s/{label}": SMALL, **lists})
    assert codes(scan()) == []
    write({f"s/{label}": (48, 65)})
    assert codes(scan()) == ["size-mismatch"]
    Path("s", label).unlink()
    assert scan()["status"] == 1


def test_classes_multiply_the_logits():
    light = {"type": "PPLiteSeg", "backbone": {"type": "STDC1"}}
    project(PHOTO, light, classes=2)
    assert codes(scan()) == []
    project(PHOTO, light, classes=150)
    assert only(scan(), "input-too-large")["bytes"] > 4 * 150 * 12_000_000


@pytest.mark.parametrize(
    ("model", "script", "said"),
    [
        (DEEPLAB, "tools/train.py", "paddle-memsafe run --set oversize=auto tools/train.py"),
        (SEGFORMER, "tools/train.py", "test_config={} test_config.is_slide=True test_config.crop_size=1024,1024"),
        (SEGFORMER, "tools/val.py", "--is_slide --crop_size 1024 1024 --stride 768 768"),
    ],
)
def test_a_fix_keeps_the_command_and_cures_the_finding(model, script, said):
    project(PHOTO, model)
    words = [script, "--config", "job.yml", "--device", "gpu", "--opts", "iters=5"]
    fix = shlex.split(only(scan(*words), "input-too-large")["fix"])
    assert said in " ".join(fix)
    assert "iters=5" in fix
    assert "--device gpu" in " ".join(fix)
    assert codes(scan(*fix)) == []


def test_a_protected_transformer_is_still_a_finding():
    project(PHOTO, SEGFORMER, memsafe={"oversize": "tile"})
    assert "refused" in only(scan(), "input-too-large")["message"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("_base_: job.yml", "includes itself"),
        ("_base_: gone.yml", "listed under _base_"),
        ("val_dataset: {type: EG1800}", "EG1800, which is not supported"),
        ("val_dataset: {type: Dataset, dataset_root: d, mode: val}", "no val_path"),
    ],
)
def test_bad_configs_are_refused(text, said):
    write({"job.yml": text})
    with pytest.raises(ValueError, match=said):
        scan_dataset("job.yml")


STEPS = [
    ("Resize", {"target_size": [100, 60]}),
    ("Resize", {"target_size": [200, 50], "keep_ratio": True, "size_divisor": 32}),
    ("ResizeByLong", {"long_size": 77}),
    ("ResizeByShort", {"short_size": 90, "max_size": 120}),
    ("LimitLong", {"max_long": 50}),
    ("LimitLong", {"min_long": 150}),
    ("Padding", {"target_size": [120, 100]}),
    ("PaddingByAspectRatio", {"aspect_ratio": 0.5}),
    ("RandomPaddingCrop", {"crop_size": [30, 20]}),
]
STOCK = """
import json, sys
import numpy as np
from paddleseg import transforms
from paddleseg.cvlibs import config
values = config.update_config_dict(config.parse_from_yaml("job.yml"), opts=sys.argv[2:])
image = lambda: {"img": np.zeros((53, 91, 3), "float32"), "trans_info": []}
sizes = [getattr(transforms, name)(**options)(image())["img"].shape[:2] for name, options in json.loads(sys.argv[1])]
print("RESULT", json.dumps([values, sizes]))
"""


def test_merging_and_resizing_are_paddlesegs():
    project(_base_=["b/one.yml", "b/two.yml"], loss={"_inherited_": False, "a": 1})
    write({"b/one.yml": "iters: 1\nloss: {b: 2}\nmodel: {c: 3}", "b/two.yml": "iters: 2\nmodel: {d: 4}\nx: {y: 1}"})
    options = ["x.y=false", "x.z=0.5,1", "batch_size=3"]
    values, sizes = python("-c", STOCK, json.dumps(STEPS), *options, cwd=Path.cwd()).result
    config = Config.from_file("job.yml")
    load(config, make_spec("job.yml", trainer_words=["--opts", *options]))
    assert json.loads(json.dumps(config.values)) == values
    assert [list(ResizeRule([step], TRANSFORMS, "")((53, 91))) for step in STEPS] == sizes
