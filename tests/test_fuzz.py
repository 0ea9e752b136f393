"""Seeded mutations of sound files end in a result or a clear error: no other exception, and no hang."""

import json
import os
import random
import re
import time
from contextlib import suppress

import pytest

from paddle_memsafe import Finding, MemSafeError, watch
from paddle_memsafe.cli import main
from paddle_memsafe.scan.headers import header_of_bytes
from paddle_memsafe.settings import Budget
from tests.support import ocr_project
from tests.support.images import encoded
from tests.support.logs import BY_CAUSE
from tests.support.process import SUPPORT
from tests.support.shapes import write_shapes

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


def survives(path, *args):
    statuses = set()
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        start = time.monotonic()
        statuses.add(
            main([*map(str, args), *(["--html", "out.html"] if len(data) % 8 == 0 else ["--json", "out.json"])])
        )
        assert time.monotonic() - start < 20
    assert statuses & {0, 1}
    assert statuses <= {0, 1, 2}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
def test_headers(form):
    read = 0
    for data in mutations(encoded((8, 8), form, orientation=6)):
        with suppress(MemSafeError):
            read += header_of_bytes(data).height > 0
    assert read


def test_sizes():
    read = 0
    for data in mutations(b"12.5 GiB"):
        for text in (data, data[:-3] + b"%"):
            with suppress(MemSafeError):
                read += Budget.parse(text.decode("latin-1")).resolve(100, 100) >= 0
    assert read


@pytest.mark.parametrize("form", ["coco", "ocr", "mmocr", "mmocr-lines", "voc", "xml"])
def test_labels(tmp_path, form):
    write_shapes(tmp_path, [(64, 96)] * 2)
    polygon = [0, 0, 900, 0, 900, 900]
    (tmp_path / "img/a.xml").write_text("<a><size><height>64</height><width>96</width></size><object/></a>")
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
