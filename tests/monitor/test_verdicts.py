"""Leak verdicts on loops that are hard to tell apart.

Each runs twice: with NumPy arrays in a new Python that has just imported Paddle, and with Paddle tensors in a fork.
"""

import pytest

from paddle_memsafe.sizes import GIB
from tests.support.loops import HEALTHY, LEAKING
from tests.support.process import CLI, SUPPORT, python
from tests.support.reports import as_json, lines, only


def verdicts(loops):
    """Under a cap that leaves a few GiB, so that the growth of a healthy loop is no threat."""
    fresh = python(SUPPORT / "loops.py", "--fresh", *loops, cap=6 * GIB, env={"LOOP_SEEDS": "0"}).result
    forked = python(SUPPORT / "loops.py", *loops, cap=6 * GIB, env={"LOOP_SEEDS": "1"}).result
    return {name: fresh[name] + forked[name] for name in loops}


@pytest.mark.slow
def test_no_healthy_loop_ever_gets_a_warning():
    runs = verdicts(HEALTHY)
    assert [name for name in runs if any("warning" in run["severities"] for run in runs[name])] == []


@pytest.mark.slow
def test_every_leak_ends_in_a_warning_with_its_holder():
    for name, runs in verdicts(LEAKING).items():
        for run in runs:
            holders = [holder or "" for severity, holder in run["last"] if severity == "warning"]
            assert any((LEAKING[name][1] or "") in holder for holder in holders), (name, run)
            assert not any(holder in holders for holder in run["taken_back"]), (name, run)


def test_a_leak_is_followed_to_its_end_beside_paddles_resident_libraries():
    runs = python(SUPPORT / "loops.py", "--fresh", "a_long_leak", cap=6 * GIB, env={"LOOP_SEEDS": "0"}).result
    (run,) = runs["a_long_leak"]
    assert (run["last"], run["taken_back"]) == ([["warning", "kept[...]"]], [])


GONE_WITH_THE_LOOP = """
import numpy as np, paddle_memsafe
def train(run):
    kept = []
    for _ in range(400):
        run.step()
        kept.append(np.ones(1 << 16))
with paddle_memsafe.watch(log_dir=".") as run:
    train(run)
"""


def test_a_holder_is_still_named_when_its_function_has_returned(tmp_path):
    python("-c", GONE_WITH_THE_LOOP, cwd=tmp_path, cap=4 * GIB)
    warning = only(as_json("report", tmp_path), "leak")
    assert (warning["severity"], warning["holder"]) == ("warning", "kept[...]")


SHORT_OF_TIME = """
import numpy as np, paddle_memsafe
kept = []
with paddle_memsafe.watch(log_dir=".") as run:
    while True:
        run.step()
        kept.append(np.ones(1 << 20))
"""


def test_a_leak_that_leaves_little_time_is_warned_of_early(tmp_path):
    python("-c", SHORT_OF_TIME, cwd=tmp_path, cap=GIB)
    output = as_json("report", tmp_path)
    warning = only(output, "leak")
    assert (warning["severity"], warning["holder"], only(output, "oom")["cause"]) == ("warning", "kept[...]", "leak")
    assert warning["steps_left"] > 20
    assert output["ranks"][0]["steps"]["train"] < 130


LEVELLING_OFF = """
import numpy as np, paddle_memsafe
kept = []
with paddle_memsafe.watch() as run:
    for step in range(500):
        run.step()
        kept += [np.ones(1 << 18)] if step < 250 else []
"""


def test_a_warning_is_withdrawn_when_the_growth_stops(tmp_path):
    (tmp_path / "s.py").write_text(LEVELLING_OFF)
    python(*CLI, "run", "s.py", cwd=tmp_path, cap=GIB)
    recorded = [line["severity"] for line in lines(tmp_path / "memsafe", "finding") if line["code"] == "leak"]
    standing = only(as_json("report", tmp_path), "leak")
    assert (recorded[-2:], standing["severity"], standing["withdrawn"]) == (["warning", "info"], "info", "warning")
