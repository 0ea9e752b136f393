"""Each finding appears, and goes once its suggested fix is applied."""

import json
import os
import shlex
import socket
import subprocess
from dataclasses import replace

import lmdb
import pytest

from paddle_memsafe import scan_dataset
from paddle_memsafe.cli import main
from paddle_memsafe.scan.scanner import find_limits, make_spec, run_scan
from paddle_memsafe.sizes import GIB, MIB
from tests.support.images import claiming, encoded
from tests.support.ocr_project import rectangle
from tests.support.process import ROOT, python
from tests.support.reports import as_json, codes, only

SMALL = (48, 64)


def scan(*args, budget="16GiB"):
    return as_json("scan", "-c", "job.yml", "--budget", budget, *args)


def fixed(finding):
    """Paste the fix, with the training command in it swapped for the words that scan takes too."""
    *commands, train = map(shlex.split, finding["fix"].split(" && "))
    assert all(main(command[1:]) == 0 for command in commands)
    return train[train.index("-o") :]


def test_mask_rcnn_on_12_megapixel_photos(coco):
    coco({"a.jpg": (2848, 4288), "b.jpg": (3000, 2000), "c.jpg": SMALL})
    output = scan("--device", "gpu", budget="12GiB")
    photo, smaller = output["findings"]
    assert (output["status"], photo["code"], photo["sample"]) == (1, "paste-too-large", "data/img/a.jpg")
    assert 20e9 < photo["bytes"] < 38e9
    assert 20e9 < smaller["bytes"] + 7e9 < 38e9  # with the 7 GB that training holds
    assert photo["protected_bytes"] < 32 * MIB
    assert codes(scan("--device", "gpu", *fixed(photo))) == []
    assert codes(scan("--split", "train")) == []
    assert codes(scan("-o", "memsafe.paste=chunk", budget="4GiB")) == ["paste-too-large"]
    assert codes(scan("-o", "memsafe.enable=false")) == ["paste-too-large"] * 2


@pytest.mark.parametrize(
    ("extra", "per_pixel"),
    [
        ("architecture: CascadeRCNN\nCascadeRCNN: {mask_post_process: MaskPostProcess}", 100 * 80),
        ("EvalReader: {batch_size: 3}", 100 * 88),
        ("architecture: QueryInst\nSparsePostProcess: {num_proposals: 300}", 300 * 80),
        ("architecture: SOLOv2", 100 * 9),
        ("architecture: DETR\nwith_mask: true", 300 * 16),
        ("architecture: PPYOLOE\nPPYOLOE: {yolo_head: PPYOLOEInsHead}", 300 * 9),
        ("architecture: MyMaskNet\nmemsafe: {}", 100 * 80),
        ("architecture: DETR\nwith_mask: true\nDETR: {post_process: MyMaskOrder}\nmemsafe: {}", 100 * 80),
        ("architecture: FasterRCNN", 0),
    ],
)
def test_each_head_has_its_cost(coco, extra, per_pixel):
    coco({"a.jpg": (2000, 3000)}, extra=extra)
    findings = [finding for finding in scan(budget="1GiB")["findings"] if finding["severity"] != "info"]
    assert [finding["bytes"] / 6e6 for finding in findings] == ([per_pixel] if per_pixel else [])
    assert not per_pixel or ("cautious" in findings[0]["message"]) == ("MyMask" in extra or "DETR" in extra)


def test_a_server_detector_on_a_phone_photo(ocr, tmp_path):
    ocr({"photo.jpg": claiming((4208, 3120), orientation=6), "small.jpg": (800, 800)})
    finding = only(scan("--device", "gpu"), "input-too-large")
    assert finding["input_shape"] == [3136, 4224]
    assert round(finding["largest_tensor"] / GIB, 6) == 3.158203
    assert "measured through a PyTorch port" in finding["message"]
    assert "cautious" in finding["message"]
    assert codes(scan("--device", "gpu", *fixed(finding))) == []
    (tmp_path / "ppocr/data/imaug").mkdir(parents=True)
    (tmp_path / "ppocr/data/imaug/operators.py").write_text("self.max_side_limit = 4000")
    assert only(scan("--device", "gpu"), "input-too-large")["input_shape"] == [2976, 4000]


def test_a_thin_image_is_named_even_within_the_budget(ocr):
    ocr({"strip.jpg": (20, 4000)})
    finding = only(scan(budget="1TiB"), "input-too-large")
    assert (finding["input_shape"], finding["severity"]) == ([736, 147200], "warning")


def test_ppdet_with_no_resize(coco):
    coco({"a.jpg": (6000, 8000)}, extra="architecture: FasterRCNN\nEvalReader: {sample_transforms: [Decode: {}]}")
    assert codes(scan(*fixed(only(scan(), "input-too-large")))) == []


def test_a_polygon_far_outside_its_image(ocr):
    ocr({"a.jpg": SMALL, "b.jpg": (600, 800)}, {"b.jpg": [[10, 10], [30000, 20], [30000, 30000], [10, 90]]})
    finding = only(scan("--split", "train"), "polygon-too-large")
    assert (finding["line"], finding["severity"]) == (2, "error")
    assert finding["bytes"] > 13 * GIB
    assert "labels.txt line 2" in finding["message"]
    assert codes(scan("--split", "train", *fixed(finding))) == []
    assert codes(scan("--split", "train", "-o", "memsafe.targets=bounded")) == []


BAD_FILES = {
    "ok.jpg": SMALL,
    "gone.jpg": None,
    "empty.jpg": b"",
    "page.jpg": b"<html>",
    "cut.jpg": encoded()[:-200],
    "giga.png": (100_000, 100_000),
}
BAD_CODES = ["input-too-large", "missing-file", "truncated-image", "unreadable-image", "unreadable-image"]


def test_bad_files_in_coco(coco):
    labels = coco({**BAD_FILES, "turned.jpg": encoded(orientation=8)})
    before = labels.read_bytes()
    output = scan("--split", "eval")
    assert codes(output) == sorted([*BAD_CODES, "size-mismatch"])
    assert "after its EXIF rotation" in only(output, "size-mismatch")["message"]
    assert codes(scan("--split", "eval", *fixed(only(output, "missing-file")))) == []
    assert labels.read_bytes() == before
    assert main(shlex.split(only(output, "missing-file")["command"])[1:]) == 2  # the copy is not overwritten


def test_bad_files_in_a_folder(coco):
    coco({**BAD_FILES, "-$(touch x) 'q'.jpg": b"no"})
    os.mkfifo("data/img/pipe.png")
    findings = scan_dataset(images="data/img", budget="16GiB")
    assert sorted(f.code for f in findings) == [BAD_CODES[0], *BAD_CODES[2:], *BAD_CODES[3:]]
    for finding in findings:
        subprocess.run(finding.fix, shell=True, check=True)
    assert scan_dataset(images="data/img", budget="16GiB") == []
    assert not os.path.exists("x")


def test_bad_lines_do_not_end_the_scan(ocr, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    labels = ocr({"a.jpg": SMALL})
    good = labels.read_text()
    bad = [
        "a.jpg",
        "a.jpg\t[{",
        'a.jpg\t[{"points": [[1, 2]], "transcription": ""}]',
        'a.jpg\t[{"points": [[1, 2], [3, 4], [5, NaN]], "transcription": ""}]',
        'a.jpg\t[{"points": [[1, 2], [3, 4], [5, 6]]}]',
        "a.jpg\t[]",
        "a.jpg\t" + "[" * 100_000,
    ]
    url, several = good.replace("a.jpg", "http://localhost/a.jpg"), good.replace("a.jpg", '["a.jpg", "b.jpg"]')
    labels.write_text("\n".join(bad) + "\n" + url + several + good)
    output = scan("--split", "eval")
    expected = [(line, "bad-label") for line in range(1, 8)] + [(8, "missing-file"), (9, "missing-file")]
    assert sorted((finding["line"], finding["code"]) for finding in output["findings"]) == expected
    (left,) = scan("--split", "eval", *fixed(output["findings"][0]))["findings"]
    assert (left["sample"], left["severity"]) == ("http://localhost/a.jpg", "warning")


def test_an_outlier_in_boxes_is_named_where_the_assigner_is_not_known(coco):
    coco({f"{index}.jpg": SMALL for index in range(5)}, boxes={"3.jpg": 4000}, extra="architecture: MyOwn")
    finding = only(scan(), "dense-ground-truth")
    assert finding["sample"] == "data/img/3.jpg"
    assert codes(scan(*fixed(finding))) == []


@pytest.mark.parametrize(("between", "cure"), [("RandomFlip", "targets=bounded"), ("MyOwnAugment", "--max-boxes")])
def test_poly2mask(coco, between, cure):
    transforms = f"[Decode: {{}}, Poly2Mask: {{}}, {between}: {{}}, Resize: {{target_size: 800, keep_ratio: true}}]"
    images = {"a.jpg": (3000, 4000), "b.jpg": SMALL}
    coco(images, boxes={"a.jpg": 200}, extra=f"TrainReader: {{sample_transforms: {transforms}}}")
    finding = only(scan("--split", "train", budget="4GiB"), "dense-ground-truth")
    assert finding["bytes"] == 3 * 200 * 12e6
    assert cure in finding["fix"]
    assert codes(scan("--split", "train", *fixed(finding), budget="4GiB")) == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"resize": {"limit_side_length": 960, "limit_type": "max"}}, "did you mean limit_side_len"),
        ({"resize": {"limit_type": "max"}}, "ignores limit_type"),
        ({"resize": {"image_shape": [64, 64], "limit_side_len": 960}}, "ignores limit_side_len"),
        ({"Train": {"sampler": {"name": "MultiScaleSampler", "scales": [[320, 32]], "first_bs": 192}}}, "first_bs"),
    ],
)
def test_ignored_settings(ocr, options, said):
    ocr({"a.jpg": SMALL}, **options)
    finding = only(scan(), "ignored-setting")
    assert said in finding["message"]
    assert codes(scan(*fixed(finding))) == []


def test_ignored_settings_in_ppdet(coco):
    coco({"a.jpg": SMALL}, extra="TrainReader: {batchsize: 1}")
    assert codes(scan(*fixed(only(scan(), "ignored-setting")))) == []
    lost = scan("--split", "eval", "-o", "BBoxPostProcess.nms.keep_top_k=5", "BBoxPostProcess.nms.nms_threshold=1")
    assert "keep_top_k=5" in only(lost, "ignored-setting")["message"]


def test_shared_memory(ocr):
    def in_docker(options):
        spec = make_spec("job.yml", options, split="train")
        return run_scan(spec, replace(find_limits(spec, "16GiB", "cpu"), shared_memory=64 * MIB)).findings

    ocr({"a.jpg": SMALL}, workers=8, augment=[{"EastRandomCropData": {"size": [640, 640]}}])
    (finding,) = in_docker([])
    assert (finding.code, finding.bytes) == ("shared-memory", 8 * 2 * 2 * 640 * 640 * 7 * 4)
    assert finding.fix.startswith("paddle-memsafe run") and "use_shared_memory" not in finding.fix
    assert in_docker(["memsafe.enable=true"]) == []


def test_ppocrlabel_paths(ocr):
    labels = ocr({"a.jpg": SMALL})
    labels.write_text("pages/" + labels.read_text())
    assert scan_dataset(images="pages", labels=labels, budget="16GiB") == []
    assert codes(scan("--split", "eval", *fixed(only(scan("--split", "eval"), "missing-file")))) == []


def test_other_label_formats(tmp_path):
    (tmp_path / "a b.jpg").write_bytes(encoded())
    (tmp_path / "a.jpg").write_bytes(encoded())
    (tmp_path / "a.xml").write_text(
        "<annotation><size><height>5</height><width>5</width></size><object><name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></object></annotation>"
    )
    far = [value for point in rectangle(0, 0, 30000, 9000) for value in point]
    entry = {"img_path": "a.jpg", "height": 48, "width": 64, "instances": [{"polygon": far}]}
    for text, expected in {
        "a.jpg a.xml\n": ["size-mismatch"],
        "a b.jpg\thello\nb.jpg\t[x]\n": ["missing-file"],
        json.dumps({"metainfo": {}, "data_list": [entry]}): ["polygon-too-large"],
        json.dumps({"file_name": "a.jpg", "annotations": [{"segmentation": [far]}]}): ["polygon-too-large"],
    }.items():
        (tmp_path / "labels").write_text(text)
        assert [finding.code for finding in scan_dataset(images=".", labels="labels", budget="16GiB")] == expected


def test_lmdb(tmp_path):
    with lmdb.open(str(tmp_path / "db")) as store, store.begin(write=True) as change:
        change.put(b"num-samples", b"3")
        for index, image in enumerate([encoded(), b"junk"], 1):
            change.put(b"image-%09d" % index, image)
            change.put(b"label-%09d" % index, b"text")
    before = sorted((path.name, path.read_bytes()) for path in (tmp_path / "db").iterdir())
    found = {finding.sample: finding.code for finding in scan_dataset(images="db")}
    assert found == {"db#image-000000002": "unreadable-image", "db#image-000000003": "bad-label"}
    assert sorted((path.name, path.read_bytes()) for path in (tmp_path / "db").iterdir()) == before


def test_script_terminal_and_html_need_no_paddle(coco, tmp_path):
    coco({"[red]<b>.jpg": (2848, 4288), "c.jpg": SMALL})
    (tmp_path / "block/paddle").mkdir(parents=True)
    (tmp_path / "block/paddle/__init__.py").write_text("raise SystemExit('imported')")
    args = ["-c", "job.yml", "--budget", "8GiB", "--html", "r.html"]
    run = python(ROOT / "scripts/scan_eval_images.py", *args, env={"PYTHONPATH": "block"})
    assert (run.status, run.err) == (1, "")
    assert "[red]<b>.jpg" in run.out
    assert "Not ready to run: 1 error. To fix that, train with paddle-memsafe run." in run.out
    assert all(text in (tmp_path / "r.html").read_text() for text in ("budget 8.00 GiB", "<polyline", "&lt;b&gt;.jpg"))


@pytest.mark.parametrize(
    ("mode", "budget", "severities"),
    [("auto", "2GiB", []), ("auto", "1GiB", ["warning"]), ("band", "1GiB", ["error"]), ("tile", "1GiB", [])],
)
def test_the_floor_of_the_exact_method(ocr, mode, budget, severities):
    ocr({"a.jpg": (3120, 4208)}, memsafe={"oversize": mode})
    findings = scan("-c", "job.yml", "--split", "eval", "--device", "cpu", "--budget", budget)["findings"]
    assert [finding["severity"] for finding in findings] == severities
    assert all(finding["bytes_in_bands"] == pytest.approx(150 * 3120 * 4208, rel=0.02) for finding in findings)


@pytest.mark.parametrize(
    ("words", "size", "shape", "fix"),
    [
        (
            ["server-det"],
            (3000, 6000),
            [1984, 4000],
            'PaddleOCR(text_det_limit_side_len=512, text_det_limit_type="max")',
        ),
        (["mobile-det"], (2000, 2000), None, None),
        (["PP-OCRv5_server_det"], (3000, 6000), [1984, 4000], "PaddleOCR(text_det_limit"),
        (["mobile-det", "--paddleocr", "2"], (3000, 6000), None, None),
        (["mobile-det", "--paddleocr", "2", "--limit-type", "min"], (20, 4000), [960, 192000], "PaddleOCR(det_limit"),
        (["mobile-rec", "--paddleocr", "2"], (12, 12000), [48, 48000], "Cut the line"),
        (["server-rec"], (12, 12000), None, None),
    ],
)
def test_a_folder_that_a_deployed_model_will_read(tmp_path, words, size, shape, fix):
    (tmp_path / "a.jpg").write_bytes(claiming(size))
    output = as_json("scan", "--images", tmp_path, "--device", "cpu", "--budget", "2GiB", "--model", *words)
    assert [finding["input_shape"] for finding in output["findings"]] == ([shape] if shape else [])
    assert all(fix in finding["fix"] for finding in output["findings"])
    assert "training" not in output["verdict"]
