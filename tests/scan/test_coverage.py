"""The scan reads the trainers' command lines and other tools' labels, and says what it did not examine."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from paddle_memsafe import scan_dataset
from paddle_memsafe.cli import main
from paddle_memsafe.scan.checks.estimates import Site
from paddle_memsafe.scan.scanner import find_limits, make_spec, run_scan
from paddle_memsafe.sizes import MIB
from tests.support.images import claiming, encoded
from tests.support.reports import as_json, codes, only

SMALL = (48, 64)
PHOTO = (3000, 4000)


def scan(*words, budget="16GiB"):
    return as_json("scan", "--budget", budget, *words)


def test_the_verdict_names_what_was_not_examined(coco):
    coco({"a.jpg": SMALL}, extra="TrainReader: {batch_size: 512}\nUnsupTrainDataset: !SemiCOCODataSet {}")
    output = scan("-c", "job.yml", "-o", "EvalDataset=!KeypointTopDownCocoDataset {}")
    assert not output["verdict"].startswith("No problem found.")
    for gap in ("the memory of training steps", "EvalDataset (a KeypointTopDownCocoDataset)", "UnsupTrainDataset"):
        assert gap in output["verdict"]
        assert gap in output["not_examined"]
    assert "the eval data set" in scan("-c", "job.yml", "--split", "train")["verdict"]


def test_a_recogniser_is_told_that_no_step_was_estimated(ocr):
    ocr({"a.jpg": SMALL}, Architecture={"model_type": "rec"})
    assert "training steps; the memory of evaluation steps" in scan("-c", "job.yml")["verdict"]


def test_the_trainers_own_command_line(coco, tmp_path):
    coco({"a.jpg": PHOTO})
    (tmp_path / "slim.yml").write_text("slim: QAT\nBBoxPostProcess: {nms: {keep_top_k: 50}}")
    line = [
        "python",
        "-u",
        "tools/train.py",
        "-c",
        "job.yml",
        "--eval",
        "--amp",
        "--slim_config",
        "slim.yml",
        "-r",
        "9",
    ]
    finding = only(scan(*line), "paste-too-large")
    assert finding["bytes"] == 50 * 80 * 12e6
    assert finding["fix"] == (
        "paddle-memsafe run tools/train.py --eval --amp --slim_config slim.yml -r 9 -c job.yml -o memsafe.paste=rle"
    )
    assert "--eval" not in only(scan("tools/train.py", "-c", "job.yml"), "paste-too-large")["fix"]
    assert "run tools/eval.py -c job.yml" in only(scan("tools/eval.py", "-c", "job.yml"), "paste-too-large")["fix"]


@pytest.mark.parametrize("words", [["scan", "-c", "job.yml"], ["scan", "--images", "."], ["report", "."]])
def test_a_mistyped_flag_is_still_refused(coco, capsys, words):
    coco({"a.jpg": SMALL})
    assert main([*words, "--budgte", "1GiB"]) == 2
    assert "unrecognized arguments: --budgte" in capsys.readouterr().err


def test_only_the_last_o_counts(coco):
    coco({"a.jpg": PHOTO})
    output = scan("-c", "job.yml", "-o", "memsafe.paste=rle", "-o", "epoch=1")
    assert codes(output) == ["ignored-setting", "paste-too-large"]
    assert only(output, "ignored-setting")["fix"].endswith("-o memsafe.paste=rle epoch=1")


def test_an_unexpected_exception_is_not_a_finding(monkeypatch, capsys):
    monkeypatch.setattr("paddle_memsafe.scan.scanner.make_spec", lambda *args, **kwargs: 1 / 0)
    assert main(["scan", "--images", "."]) == 2
    assert "internal error: ZeroDivisionError" in capsys.readouterr().err


def test_centernet_runs_at_native_size(coco):
    reader = "EvalReader: {sample_transforms: [Decode: {}, WarpAffine: {keep_res: true}], batch_transforms: []}"
    coco({"a.jpg": (6000, 8000)}, extra=f"architecture: CenterNet\n{reader}")
    assert only(scan("-c", "job.yml"), "input-too-large")["input_shape"] == [6016, 8032]


@pytest.mark.parametrize(("size", "per_pixel"), [("small", 246), ("medium", 5440)])
def test_pp_ocrv6(ocr, size, per_pixel):
    network = {"Backbone": {"name": "PPLCNetV4", "model_size": size}, "Neck": {"name": "RepLKFPN"}}
    ocr({"a.jpg": (3008, 4000)}, Architecture=network)
    assert only(scan("-c", "job.yml", budget="1GiB"), "input-too-large")["bytes"] == per_pixel * 3008 * 4000


@pytest.mark.parametrize(("crop", "needed"), [("RandomCrop", [8 * 2 * 2 * 640 * 640 * 7 * 4]), ("MyOwnCrop", [])])
def test_shared_memory_follows_a_known_crop_and_is_not_guessed_after_an_unknown_one(ocr, crop, needed):
    ocr({"a.jpg": PHOTO}, workers=8, augment=[{crop: {"size": [640, 640]}}])
    spec = make_spec("job.yml", split="train")
    limits = find_limits(spec, "16GiB", "cpu")
    result = run_scan(spec, type(limits)(**{**vars(limits), "shared_memory": 64 * MIB}))
    assert [finding.bytes for finding in result.findings] == needed
    assert any("MyOwnCrop" in gap for gap in result.not_examined) == (not needed)


def test_the_worst_samples_can_be_asked_for(ocr):
    ocr({f"{index}.jpg": (800 + 32 * (index * 7 % 50), 1600) for index in range(50)})
    spec = make_spec("job.yml", split="eval")
    first, second, *rest = run_scan(spec, find_limits(spec, "1TiB", "cpu")).splits[0].worst.at(Site.NETWORK)
    assert (Path(first.sample).name, first.shape, first.bytes) == ("7.jpg", (2368, 1600), 5500 * 2368 * 1600)
    assert (second.shape, len(rest)) == ((2336, 1600), 30)


def test_the_data_set_class_that_paddlex_writes(coco):
    coco({"a.jpg": SMALL, "gone.jpg": None})
    Path("job.yml").write_text(Path("job.yml").read_text().replace("!COCODataSet {", "{name: COCODetDataset, "))
    assert codes(scan("-c", "job.yml")) == ["missing-file"] * 2


def voc(width=64, difficult="0"):
    box = "<bndbox><xmin>4</xmin><ymin>4</ymin><xmax>24</xmax><ymax>24</ymax></bndbox>"
    size = f"<size><width>{width}</width><height>48</height></size>"
    return f"<annotation>{size}<object><name>x</name><difficult>{difficult}</difficult>{box}</object></annotation>"


def labelme(points=((4, 4), (24, 24)), shape_type="rectangle", **more):
    shapes = [{"label": "箱子", "points": points, "shape_type": shape_type}]
    return json.dumps({"shapes": shapes, "imagePath": "..\\x\\a.jpg", "imageHeight": 48, "imageWidth": 64, **more})


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.xml", voc(), []),
        ("a.xml", voc(width=640), ["size-mismatch"]),
        ("a.xml", voc(difficult=""), ["bad-label"]),
        ("gone.xml", voc(), ["missing-file"]),
        ("gt_a.txt", "\ufeff2,3,40,3,40,15,2,15,1,234\r\n2,3,30000,3,40,15,2,15,###\r\n", []),
        ("gt_a.txt", '2, 3, 40, 15, "EXIT"\n2 3 40 15 "出口"\n2,3,40,3,40,15,2,15,Latin,a,b\n', []),
        ("gt_a.txt", "", []),
        ("gt_a.txt", "2,3,30000,3,30000,9000,2,15,EXIT", ["polygon-too-large"]),
        ("gt_a.txt", "2,3,EXIT", ["bad-label"]),
        ("gt_gone.txt", "2,3,40,3,40,15,2,15,EXIT", ["missing-file"]),
        ("a.json", labelme(), []),
        ("renamed.json", labelme(), []),
        ("in.json", labelme(imagePath="in.jpg", imageData=base64.b64encode(claiming(SMALL)).decode()), []),
        ("a.json", labelme(imageWidth=7), ["size-mismatch"]),
        ("a.json", labelme([[0, 0], [9000, 0], [9, 9]], "polygon"), ["polygon-too-large"]),
        ("a.json", labelme([[0, 0], [9, 9]], "polygon"), ["bad-label"]),
        ("a.json", "{", ["bad-label"]),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_folder_with_a_label_file_for_each_image(name, text, expected):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    Path("images/a.png").write_bytes(encoded(form="PNG"))
    Path("labels", name).write_text(text, encoding="utf-8")
    output = scan("--images", "images", "--labels", "labels")
    assert (codes(output), output["splits"][0]["samples"]) == (expected, 1)
    for finding in output["findings"]:
        subprocess.run(finding["fix"], shell=True, check=True)
        assert [path.name for path in Path("labels").iterdir()] == [f"{name}.bad"]


@pytest.mark.parametrize(("form", "options"), [("PNG", {}), ("BMP", {}), ("JPEG", {"progressive": True})])
def test_a_cut_image_that_opencv_never_decodes_is_an_error(form, options):
    Path("a.jpg").write_bytes(encoded(form=form, **options)[:-300])
    assert [(f.code, f.severity) for f in scan_dataset(images=".", budget="16GiB")] == [("truncated-image", "error")]


def test_a_sound_image_is_never_to_be_removed(coco):
    import tifffile

    coco({"a.tif": None, "b.jpg": SMALL, "gone.jpg": None})
    tifffile.imwrite(
        "data/img/a.tif", [[[0] * 7] * 64] * 48, dtype="uint8", photometric="minisblack", planarconfig="contig"
    )
    output = scan("--images", "data/img", "--labels", "data/ann.json")
    assert "The file is sound" in only(output, "unreadable-image")["fix"]
    assert main(only(output, "missing-file")["fix"].split()[1:]) == 0
    assert "a.tif" in Path("data/ann.mended.json").read_text()
