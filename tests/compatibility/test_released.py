"""A program that follows a released manual keeps working, and a stored record opens whole.

Only what the manual names is pinned: names, arguments, flags, settings and JSON keys. Everything else may change.
Each folder in `records/` was written by a release numbered 0.1.0, and `report.json` is what that release made of it.
`guard`, `suspects` and `withdrawn` come from commit 5eba8d6, and the others from 3dfbf2d.
The one named `gpu` comes from a PyTorch script on an NVIDIA H200.
"""

import inspect
import json
import re
from pathlib import Path

import pytest

import paddle_memsafe
from paddle_memsafe.cli import main
from tests.support.images import claiming
from tests.support.process import CLI, ROOT, python
from tests.support.reports import as_json

RECORDS = Path(__file__).with_name("records")
SIGNATURES = {
    "Finding.to_json": "(self)",
    "Finding.from_json": "(data)",
    "Finding.for_command": "(self, words)",
    "RleMasks": "(rles, dtype=<class 'numpy.int32'>)",
    "border_map": "(polygons, image_size, shrink_ratio=0.4, thresh_min=0.3, thresh_max=0.7)",
    "disable": "()",
    "enable": "(**settings)",
    "paste_masks_rle": "(masks, boxes, image_size, threshold=0.5)",
    "scan_dataset": "(config=None, options=(), *, images=None, labels=None, budget=None, device=None, split='all', "
    "encoding=None, model=None, paddleocr=3, limit_side_len=None, limit_type=None)",
    "watch": "(**settings)",
}
PADDLE_SIGNATURES = {
    "protect": "(layer, **settings)",
    "MemSafeCallback": "(**settings)",
    "MemSafeCallback.attach": "(self, trainer)",
    "MemSafeCallback.attach_ppocr": "(self)",
}
SETTINGS = {
    "enable": [True, False],
    "budget": ["auto", "12GiB", "12GB", "512MiB", "80%"],
    "paste": ["rle", "chunk", "cap", "off", False],
    "oversize": ["auto", "band", "tile", "cap", "error", "off"],
    "targets": ["bounded", "off"],
    "no_grad": [[], ["model.head.targets"], "model.head.targets"],
    "recompute": [True, False],
    "export": ["stock", "small-masks"],
    "preflight": ["warn", "error", "off"],
    "monitor": [True, False],
    "log_dir": ["logs"],
}
FINDING_KEYS = {"code", "severity", "sample", "bytes", "message", "fix"}


def without_additions(function, released):
    """The signature without annotations, and without the optional parameters that came later."""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name in released.translate(str.maketrans("(),=*", "     ")).split()
        or parameter.default is parameter.empty
    ]
    first_names = list(inspect.signature(function).parameters)
    positional = [parameter.name for parameter in kept if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    assert first_names[: len(positional)] == positional, "a new parameter stands before a released one"
    return str(inspect.Signature(kept))


def public(dotted):
    value = paddle_memsafe
    for name in dotted.split("."):
        value = getattr(value, name)
    return value


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert name.partition(".")[0] in paddle_memsafe.__all__
    assert without_additions(public(name), SIGNATURES[name]) == SIGNATURES[name]


@pytest.mark.trainer
@pytest.mark.parametrize("name", PADDLE_SIGNATURES)
def test_signatures_that_need_paddle(name):
    assert without_additions(public(name), PADDLE_SIGNATURES[name]) == PADDLE_SIGNATURES[name]
    assert paddle_memsafe.MemSafeCallback().findings == []


def test_errors():
    assert issubclass(paddle_memsafe.MemSafeError, ValueError)
    assert issubclass(paddle_memsafe.BudgetError, MemoryError)


def test_the_object_that_watch_gives(tmp_path):
    released = "(phase='train', sample=None, *, shape=None, epoch=None)"
    with paddle_memsafe.watch(log_dir=tmp_path) as run:
        assert without_additions(run.step, released) == released
        run.step("train", "a.jpg")
        assert (run.sample, run.findings) == ("a.jpg", [])


def test_a_finding_is_plain_data(tmp_path):
    (tmp_path / "a.jpg").write_bytes(claiming((2848, 4288)))
    finding = paddle_memsafe.scan_dataset(images=tmp_path, budget="16GiB")[0]
    assert (finding.code, f"{finding.code} {finding.severity}") == ("paste-too-large", "paste-too-large error")
    assert set(dir(finding)) >= FINDING_KEYS | {"details", "suspects"}
    assert paddle_memsafe.Finding.from_json(json.loads(json.dumps(finding.to_json()))).to_json() == finding.to_json()


@pytest.mark.parametrize("key", SETTINGS)
def test_settings(key):
    for value in SETTINGS[key]:
        paddle_memsafe.enable(**{key: value})
    with pytest.raises(paddle_memsafe.MemSafeError, match=key):
        paddle_memsafe.enable(**{key: {"not": "valid"}})


def test_flags_and_json_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jpg").write_bytes(claiming((48, 64)))
    Path("l.txt").write_text("a.jpg|word\ngone.jpg|word\n")
    Path("m.yml").write_text("Global: {}\nEval: {dataset: {name: SimpleDataSet, data_dir: ., label_file_list: l.txt}}")
    Path("a.log").write_text("MemoryError\n")
    options = ["Eval.dataset.delimiter='|'", "Global.use_gpu=false"]
    words = ["-c", "m.yml", "-o", *options, "--budget", "1GiB", "--device", "cpu", "--split", "eval"]
    scan = as_json("scan", *words, "--encoding", "utf-8", "--html", "scan.html")
    assert (scan["format"], scan["status"], scan["budget"], scan["device"]) == (1, 1, 1 << 30, "cpu")
    assert set(scan) >= {"verdict", "splits", "not_examined"}
    assert set(scan["findings"][0]) >= FINDING_KEYS | {"line", "options"}
    script = python(ROOT / "scripts/scan_eval_images.py", *words[:-2], "--json", "-")
    assert json.loads(script.out)["findings"][0]["sample"] == scan["findings"][0]["sample"]

    flags = ["--max-boxes", "9", "--delimiter", "|", "--encoding", "utf-8", "--polygons", "ignored"]
    assert main(["mend", "--images", ".", "--labels", "l.txt", *flags]) == 0
    assert Path("l.mended.txt").read_text() == "a.jpg|word\n"
    Path("t.txt").write_text("a.jpg\tword\n")
    assert as_json("scan", "--images", ".", "--labels", "t.txt")["status"] == 0
    deployed = ["--model", "mobile-det", "--paddleocr", "2", "--limit-side-len", "960", "--limit-type", "max"]
    assert as_json("scan", "--images", ".", *deployed, "--budget", "16GiB")["status"] == 0

    explained = as_json("explain", "a.log", "--html", "explain.html")
    assert set(explained) >= {"format", "verdict", "findings"}
    assert set(explained["findings"][0]) >= FINDING_KEYS | {"cause", "suspects"}
    assert main(["report", str(RECORDS / "leak"), "--html", "report.html"]) == 0
    assert main(["configs", "examples"]) == 0
    assert {path.name for path in Path("examples").iterdir()} >= {"memsafe.yml", "memsafe_ppocr.yml"}
    assert all(Path(f"{name}.html").exists() for name in ("scan", "explain", "report"))


def test_flags_of_run(tmp_path):
    run = python(*CLI, "run", "--set", "paste=chunk", "--set", "monitor=false", "-m", "json.tool", stdin=b"7")
    assert (run.status, run.out) == (0, "7\n")


def test_the_version_is_the_newest_in_the_changelog():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1]
    assert python(*CLI, "--version").out == f"paddle-memsafe {newest}\n"


def holds(now, then):
    """Whether `now` has all that `then` had. It may have further keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDS.iterdir()))
def test_stored_records_open_whole_and_unchanged(name, monkeypatch):
    monkeypatch.chdir(RECORDS)
    before = {path: path.read_bytes() for path in Path(name).iterdir()}
    then = json.loads(Path(name, "report.json").read_text())
    del then["verdict"]  # a sentence for people, which may be reworded
    now = as_json("report", name)
    assert holds(now, then), now
    assert {path: path.read_bytes() for path in Path(name).iterdir()} == before
