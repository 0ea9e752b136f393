import os

import pytest

from paddle_memsafe import Finding, watch
from paddle_memsafe.cli import main
from tests.support.reports import as_json, codes

NASTY = "[bold red]<script>alert(1)</script>\x1b[2J 图片.jpg"


@pytest.fixture
def record(tmp_path):
    with watch(log_dir=tmp_path) as run:
        for step in range(30):
            run.step("train" if step < 20 else "eval", NASTY)
        run.recorder.report(Finding("oom", "error", f"About {NASTY}", "fix <b>", NASTY, 5))
    return next(tmp_path.glob("*.jsonl"))


def test_names_stay_text(record, tmp_path, capsys):
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "new/r.html")]) == 1
    out, page = capsys.readouterr().out, (tmp_path / "new/r.html").read_text(encoding="utf-8")
    assert "[bold red]<script>alert(1)</script>\\x1b[2J 图片.jpg" in out
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "\x1b", "http:", "https:", "src="))
    assert all(text in page for text in ("<polyline", 'href="#finding-1"', "eval</span>", "limit"))


def test_the_newest_records_below_a_save_folder(tmp_path, capsys):
    for folder, steps in (("rec/ic15/memsafe", 1), ("db_mv3/memsafe", 2)):
        with watch(log_dir=tmp_path / folder) as run:
            for _ in range(steps):
                run.step("train")
    os.utime(next(tmp_path.glob("rec/**/*.jsonl")), (1, 1))
    assert as_json("report", tmp_path)["ranks"][0]["steps"] == {"train": 2}
    assert as_json("report", tmp_path / "rec")["ranks"][0]["steps"] == {"train": 1}
    assert main(["report", str(tmp_path / "memsafe")]) == 2
    assert f"did you mean {tmp_path / 'db_mv3/memsafe'}?" in capsys.readouterr().err


def test_a_torn_last_line_is_tolerated(record):
    record.write_bytes(record.read_bytes() + b'{"type":"step","t":1')
    output = as_json("report", record)
    assert (output["ranks"][0]["steps"], codes(output, ["info"])) == ({"train": 20, "eval": 10}, ["bad-record"])


def test_a_foreign_file_beside_a_record_is_named(record, tmp_path):
    (tmp_path / "other.jsonl").write_text('{"loss": 1}\n')
    assert "other.jsonl is not a paddle_memsafe record" in as_json("report", tmp_path)["findings"][1]["message"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"\x89PNG\0\0", "is not a paddle_memsafe record"),
        (lambda data: data[:40], "torn in its first line"),
        (lambda data: b"", "is empty"),
        (lambda data: data.replace(b'"format":1', b'"format":2'), "has record format 2"),
        (lambda data: data.replace(b'"phase":"eval"', b'"phase":[]'), "is damaged"),
    ],
)
def test_unusable_files(record, capsys, change, message):
    record.write_bytes(change(record.read_bytes()))
    capsys.readouterr()
    assert main(["report", str(record.parent)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert record.name in error


def test_the_record_is_never_overwritten(record):
    before = record.read_bytes()
    assert main(["report", str(record), "--json", str(record)]) == 2
    assert record.read_bytes() == before
