"""Seeded mutations of sound files end in a result or a clear error: no other exception, and no hang."""

import faulthandler
import io
import json
import os
import random
import re
import signal
import sys
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path

import pytest

from paddle_memsafe import Finding, MemSafeError, watch
from paddle_memsafe.cli import main
from paddle_memsafe.scan.headers import header_of_bytes, header_of_file
from paddle_memsafe.settings import Budget
from tests.support import ocr_project
from tests.support.image_formats import ORIENTED, UPRIGHT
from tests.support.logs import BY_CAUSE
from tests.support.process import SUPPORT
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs SIGALRM to interrupt a hang")
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
VALUES = [
    b"null",
    b"[]",
    b"{}",
    b'""',
    b'"x"',
    b"-1",
    b"0",
    b"1e999",
    b"NaN",
    b"9" * 400,
    b"true",
    b"[[1]]",
    b'"\\ud800"',
]
BYTES = [b"\0", b"\xff", b"\n", b"\t", b"[" * 2000, b"\xff" * 4, b"\xef\xbb\xbf", b'"', b"*a", b"!!int "]


def mutations(data):
    rng = random.Random(0)
    tokens = [match.span() for match in re.finditer(rb'"[^"\n]*"|\[[^\[\]]*\]|\{[^{}]*\}|[\w./]+', data)]
    for _ in range(ROUNDS):
        start = rng.randrange(min(len(data), rng.choice([200, len(data)])))
        stop, new = start + rng.choice([0, 1, 4, len(data)]), rng.choice([*BYTES, b"", rng.randbytes(2)])
        if rng.random() < 0.7:
            (start, stop), new = rng.choice(tokens), rng.choice(VALUES)
        yield data[:start] + new + data[stop:]


class Hang(BaseException):
    """Not an Exception, so that the command cannot report it as one of its own errors."""


@contextmanager
def deadline(seconds=20):
    """Interrupt the block with Hang. If it is stuck in C code, which no signal interrupts, end the process."""

    def interrupt(*_):
        raise Hang(f"still running after {seconds} s")

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(seconds + 30, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def checked_status(path, args, output="out.json"):
    """Run the command once. It must write a result that fits its status, or refuse and name the file."""
    output, errors = Path(output), io.StringIO()
    output.unlink(missing_ok=True)
    with deadline(), redirect_stderr(errors):
        status = main([*args, f"--{output.suffix[1:]}", str(output)])
    context = f"{errors.getvalue()}\n{path.name} holds {path.read_bytes()[:3000]!r}"
    assert "internal error" not in errors.getvalue(), context
    if status == 2:
        assert path.name in errors.getvalue(), context
    elif output.suffix == ".html":
        assert status in (0, 1), context
        assert "</html>" in output.read_text(encoding="utf-8"), context
    else:
        severities = [finding["severity"] for finding in json.loads(output.read_bytes())["findings"]]
        assert status == int("error" in severities), context
    return status


def survives(path, *args):
    """The sound file is not refused, each mutation of it passes `checked_status`, and mutations change the status."""
    assert checked_status(path, args) != 2
    statuses = set()
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        statuses.add(checked_status(path, args, "out.html" if len(data) % 8 == 0 else "out.json"))
    assert len(statuses) > 1


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_hang_is_interrupted():
    with pytest.raises(Hang), deadline(0.05):
        while True:
            with suppress(Exception):
                sum(range(1000))


@pytest.mark.parametrize(
    ("status", "said"), [(2, "a.log: internal error"), (2, "something is wrong"), (0, ""), (3, "a.log")]
)
def test_a_crash_a_nameless_refusal_and_a_wrong_status_are_caught(tmp_path, monkeypatch, status, said):
    def faulty_main(args):
        print(said, file=sys.stderr)
        Path(args[-1]).write_text('{"findings": [{"severity": "error"}]}')
        return status

    monkeypatch.setitem(globals(), "main", faulty_main)
    (tmp_path / "a.log").touch()
    with pytest.raises(AssertionError, match="holds b''"):
        checked_status(tmp_path / "a.log", ["explain", "a.log"])


@pytest.mark.parametrize("name", [*UPRIGHT, *(f"rotated {name}" for name in ORIENTED)])
def test_headers(tmp_path, name):
    """A file and its bytes in memory give the same header, or the same refusal."""

    def outcome(read, source):
        try:
            header = read(source)
        except MemSafeError as error:
            return str(error)
        assert min(header.height, header.width) > 0
        assert header.decodable or header.truncated or header.note
        return header

    sound = UPRIGHT[name]() if name in UPRIGHT else ORIENTED[name.removeprefix("rotated ")](6)
    path, outcomes = tmp_path / "image", set()
    with deadline():
        for data in mutations(sound):
            path.write_bytes(data)
            outcomes.add(in_memory := outcome(header_of_bytes, data))
            assert outcome(header_of_file, str(path)) == in_memory
    assert len(outcomes) > 1


def test_sizes():
    read = 0
    for data in mutations(b"12.5 GiB"):
        for text in (data, data[:-3] + b"%"):
            with deadline(), suppress(MemSafeError):
                read += Budget.parse(text.decode("latin-1")).resolve(100, 100) >= 0
    assert 0 < read < 2 * ROUNDS


@pytest.mark.parametrize("form", ["coco", "ocr", "mmocr", "mmocr-lines", "voc", "xml"])
def test_labels(tmp_path, form):
    write_shapes(tmp_path, [(64, 96)] * 2)
    polygon = [0, 0, 900, 0, 900, 900]
    (tmp_path / "img/a.xml").write_text(
        "<a><size><height>64</height><width>96</width></size><object><name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></object></a>"
    )
    text = {
        "coco": (tmp_path / "ann.json").read_text(),
        "ocr": f"0.jpg\t{json.dumps(ocr_project.label([ocr_project.rectangle(0, 0, 900, 9)]))}\n" * 3,
        "mmocr": json.dumps(
            {"data_list": [{"img_path": "0.jpg", "height": 64, "width": 96, "instances": [{"polygon": polygon}]}]}
        ),
        "mmocr-lines": (json.dumps({"file_name": "0.jpg", "annotations": [{"segmentation": [polygon]}]}) + "\n") * 2,
    }.get(form, "0.jpg a.xml\n1.jpg a.xml\n")
    (tmp_path / "labels").write_text(text)
    survives(tmp_path / ("img/a.xml" if form == "xml" else "labels"), "scan", "--images", "img", "--labels", "labels")


@pytest.mark.parametrize("trainer", ["ppdet", "ppocr"])
def test_configs(tmp_path, trainer):
    if trainer == "ppocr":
        ocr_project.write_config(tmp_path, resize={"limit_side_len": 960, "limit_type": "max"})
    else:
        write_shapes(tmp_path / "data/val", [(64, 96)])
        (tmp_path / "job.yml").write_bytes((SUPPORT / "tiny_mask_rcnn.yml").read_bytes())
    survives(tmp_path / "job.yml", "scan", "-c", "job.yml", "--budget", "1MiB")


@pytest.mark.parametrize("cause", ["mask-paste", "leak"])
def test_logs(tmp_path, cause):
    (tmp_path / "a.log").write_text(BY_CAUSE[cause][-2500:])
    survives(tmp_path / "a.log", "explain", "a.log")


@pytest.mark.parametrize("ended", [True, False])
def test_records(tmp_path, ended):
    with watch(log_dir="logs") as run:
        run.recorder.report(Finding("leak", "warning", "m", "f", "a.jpg", 5))
        for phase in ("train", "eval"):
            run.step(phase, "a.jpg", shape=[1, 2])
    (record,) = (tmp_path / "logs").iterdir()
    if not ended:
        text = record.read_text().replace(f'"pid":{os.getpid()}', '"pid":4194000')
        record.write_text(text.partition('{"type":"pause"')[0])
    survives(record, "report", "logs")
