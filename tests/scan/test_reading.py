"""Files as users save them, and files that must be refused."""

import json
import os
import re
from pathlib import Path

import pytest

from paddle_memsafe import MemSafeError, scan_dataset
from paddle_memsafe.cli import main
from paddle_memsafe.scan.labels import jsonstream
from paddle_memsafe.scan.scanner import make_spec
from paddle_memsafe.text import TextFile
from tests.support.images import encoded

IMAGES = {"照片 1.JPG": (3120, 4208), "really-a-png.jpg": encoded(form="PNG")}
# How the file is changed, and whether PaddleOCR and PaddleDetection trip over that.
HABITS = {
    "CRLF": (lambda text: text.replace("\n", "\r\n").encode(), False, False),
    "BOM": (lambda text: text.encode("utf-8-sig"), True, True),
    "blank lines": (lambda text: text.replace("\n", "\n\n").encode(), True, False),
    "GBK": (lambda text: text.encode("gbk"), True, True),
    "UTF-16": (lambda text: text.encode("utf-16"), True, True),
    "UTF-16 with no mark": (lambda text: text.encode("utf-16-le"), True, True),
    "strings": (lambda text: re.sub(r"(?<=[\[ ])(\d+)(?=[,\]}])", r'"\1"', text).encode(), False, True),
    "backslashes": (lambda text: text.replace("照", ".\\照" if "\t" in text else ".\\\\照").encode(), True, True),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("trainer", ["ocr", "coco"])
def test_files_as_users_save_them(request, trainer, habit):
    def scan(*options):
        findings = scan_dataset("job.yml", options, budget="16GiB", split="eval")
        return [(os.path.normpath(f.sample), f.bytes) for f in findings if f.code != "bad-label"], findings

    labels = request.getfixturevalue(trainer)(IMAGES)
    clean, _ = scan()
    change, *trips = HABITS[habit]
    labels.write_bytes(change(labels.read_text(encoding="utf-8")))
    result, findings = scan()
    assert result == clean != []
    tripped = [finding for finding in findings if finding.code == "bad-label"]
    assert bool(tripped) == trips[trainer == "coco"]
    for finding in tripped[:1]:
        assert main(finding.details["command"].split()[1:]) == 0
        result, findings = scan(*finding.details["options"])
        assert (result, len(findings)) == (clean, len(clean))


def test_json_is_streamed_across_blocks(tmp_path, monkeypatch):
    data = {"n": 12345.678e3, "a": [{"x": "é" * size, "y": [1.5, None, True]} for size in range(99)], "b": [], "c": [7]}
    (tmp_path / "a.json").write_text(json.dumps(data, indent=1))
    monkeypatch.setattr(jsonstream, "_BLOCK", 7)
    items = list(jsonstream.json_items(TextFile("a.json"), {}))
    assert [item[:2] for item in items if item.key] == [("a", item) for item in data["a"]] + [("c", 7)]
    assert "".join(item.before + item.text for item in items) == (tmp_path / "a.json").read_text()


def test_tags_are_not_executed(coco):
    coco({"a.jpg": (48, 64)}, extra="x: !!python/object/apply:os.mkdir [made]")
    assert scan_dataset("job.yml") == []
    assert not os.path.exists("made")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "aliases expand"),
        ("a: &a [*a]", "aliases expand"),
        ("a: " + "[" * 5000, "nests more than 64"),
        ("_BASE_: [bad.yml]", "includes itself"),
        ("_BASE_: [nope.yml]", r"nope.yml: No such file.*_BASE_ in bad.yml"),
        ("a: 1\n b: 2", "bad.yml line 2"),
        ("just words", "not a config"),
        ("a: 1", "names no train or eval data set"),
        ("EvalDataset: !MOTDataSet {}", "MOTDataSet, which is not supported"),
        ("memsafe: {past: rle}", "did you mean 'paste'"),
        ("EvalDataset: {anno_path: x.json}", "nothing to scan: x.json: No such file"),
    ],
    ids=lambda value: value[:20],
)
def test_configs_that_are_refused(tmp_path, text, message):
    (tmp_path / "bad.yml").write_text(text)
    with pytest.raises(MemSafeError, match=message):
        scan_dataset("bad.yml")


def test_base_depth_is_limited(tmp_path):
    for level in range(40):
        (tmp_path / f"{level}.yml").write_text(f"_BASE_: [{level + 1}.yml]")
    with pytest.raises(MemSafeError, match="32 levels"):
        scan_dataset("0.yml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg\t" + b"x" * (17 << 20), "line 1 is over 16 million"),
        (b"a.jpg hello\n", "no tab"),
        (b"", "no text"),
        (bytes(range(256)) * 9, "binary"),
        (b'{"images": [{"id": 1},\n{"id" 2}]}', "line 2 is not valid JSON"),
        (b'{"shapes": [1]}', "no 'images'"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_label_files_that_are_refused(tmp_path, content, message):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(MemSafeError, match=f"labels.txt.*{message}"):
        scan_dataset(images=".", labels="labels.txt")


@pytest.mark.parametrize("variable", ["PADDLEDETECTION", "PADDLEOCR"])
def test_every_stock_config_loads_or_says_why_not(variable):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a checkout")
    loaded = 0
    for path in Path(os.environ[variable], "configs").rglob("*.y*ml"):
        try:
            loaded += bool(make_spec(path).splits)
        except MemSafeError as error:
            assert re.search("not supported|names no|No such file|undefined alias", str(error))
    assert loaded > 80
