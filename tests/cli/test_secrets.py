"""A secret on the command line reaches the script, and nothing that is stored or made to be shared."""

import json
import sys

import pexpect
import pytest

from paddle_memsafe.sizes import GIB
from tests.support.logs import EVAL, gpu_error, trace
from tests.support.process import CLI, ROOT, python

SECRETS = ["--token", "Zq81x-one", "-c", "job.yml", "-o", "wandb.api_key=Zq81x-two", "epoch=3"]
FAILS = """
import sys, numpy, paddle_memsafe
open("argv.txt", "w").write(" ".join(sys.argv))
def paste_mask():
    numpy.ones(4 << 30, numpy.uint8)
with paddle_memsafe.watch(budget="1GiB") as run:
    run.step("eval", "https://example.invalid/a.jpg?token=Zq81x-three")
    {}
"""
REFUSED = "raise paddle_memsafe.BudgetError('no room', device='cpu', needed=2, budget=1, refusal='nothing-fits')"


def all_outputs(folder, *command):
    shown = python(*CLI, *command, "--json", "r.json", "--html", "r.html", cwd=folder)
    assert shown.status in (0, 1), shown.err
    return shown.out + (folder / "r.json").read_text() + (folder / "r.html").read_text()


@pytest.mark.parametrize(
    ("launcher", "code"),
    [
        ([*CLI, "run"], "pass"),
        ([*CLI, "run"], FAILS.format(REFUSED)),
        ([], FAILS.format(REFUSED)),
        ([], FAILS.format("raise ValueError('the server refused ' + sys.argv[2])")),
    ],
    ids=["no loop", "a fix under run", "a fix under python", "an error that repeats it"],
)
def test_records_and_reports(tmp_path, launcher, code):
    (tmp_path / "x.py").write_text(code)
    run = python(*launcher, "x.py", *SECRETS, cwd=tmp_path, cap=GIB)
    record = "".join(path.read_text() for path in tmp_path.glob("memsafe/*"))
    shared = all_outputs(tmp_path, "report", "memsafe")
    assert "Zq81x" not in record + shared + "".join(run.said)
    assert "wandb.api_key=MASKED epoch=3" in shared
    assert code == "pass" or " ".join(SECRETS) in (tmp_path / "argv.txt").read_text()


def test_a_record_that_already_holds_one(tmp_path):
    (old,) = (ROOT / "tests/compatibility/records/killed").glob("*.jsonl")
    first, *rest = old.read_text().splitlines(keepends=True)
    (tmp_path / old.name).write_text(
        json.dumps({**json.loads(first), "command": ["x.py", *SECRETS]}) + "\n" + "".join(rest)
    )
    assert "Zq81x" not in all_outputs(tmp_path, "report", ".")


def test_an_explained_log(tmp_path):
    frames = trace("tools/train.py <module>", *EVAL, "ppdet/modeling/post_process.py paste_mask")
    error = gpu_error("3.000000GB", "14.000000GB", "1.700000GB")
    (tmp_path / "log").write_text(f"python tools/train.py {' '.join(SECRETS)}\n{frames}{error}")
    shared = all_outputs(tmp_path, "explain", "log")
    assert ("Zq81x" in shared, "in place of MASKED" in shared) == (False, True)


def test_a_fix_on_the_users_own_screen_is_whole(tmp_path):
    (tmp_path / "x.py").write_text(FAILS.format(REFUSED))
    screen = pexpect.spawn(sys.executable, ["x.py", *SECRETS], cwd=tmp_path, encoding="utf-8", timeout=120).read()
    assert f"--set budget=auto x.py {' '.join(SECRETS)}" in screen


def test_every_finding_that_a_scan_prints(tmp_path):
    (tmp_path / "labels.txt").write_text("".join(f"{n}.jpg?token=Zq81x-{n}\t[]\n" for n in range(8)))
    shown = python(*CLI, "scan", "--images", ".", "--labels", "labels.txt", cwd=tmp_path).out
    assert "Zq81x" not in shown
    assert "4.jpg?token=MASKED" in shown
