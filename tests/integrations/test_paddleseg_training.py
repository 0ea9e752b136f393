"""PaddleSeg's real `train`: recorded, in less memory, rescued, restarted, and measured by `dry-run`."""

import json
import pickle
import re
import shlex

import numpy as np
import pytest

from paddle_memsafe.sizes import GIB, MIB
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes, lines, only
from tests.support.seg_project import TOOL, run_tool, write_project

pytestmark = pytest.mark.trainer

# The validations give these metrics in turn, across all starts of the script. Each mishap happens once.
SCRIPTED = """
import json, os, signal, sys
from pathlib import Path
import seg_tool
module = sys.modules["paddleseg.core.train"]

def evaluate(*args, **kwargs):
    outcome, *rest = json.loads(Path("outcomes.json").read_text())
    Path("outcomes.json").write_text(json.dumps(rest))
    if outcome == "memory":
        seg_tool.paddle.ones([1 << 20, 1 << 20])
    if outcome == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return outcome, 0, 0, 0, 0

module.evaluate = evaluate
seg_tool.main(sys.argv[1:])
"""
TRAIN = ["train", "--config", "job.yml", "--do_eval"]


def weights(folder):
    saved = pickle.loads((folder / "model.pdparams").read_bytes())
    return {name: value for name, value in saved.items() if isinstance(value, np.ndarray)}


def are_same(first, second):
    first, second = weights(first), weights(second)
    return len(first) > 50 and all(np.array_equal(value, second[name]) for name, value in first.items())


def paste(command, folder, **options):
    program, *words = shlex.split(command)
    assert program == "paddle-memsafe"
    return python(*CLI, *words, cwd=folder, **options)


def run_scripted(folder, outcomes, *flags, args=()):
    write_project(folder, iters=3)
    (folder / "main.py").write_text(SCRIPTED)
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
    return python(*CLI, "run", *flags, "main.py", *TRAIN, "--save_interval", 1, *args, cwd=folder, cap=3 * GIB)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("stock"), train=[(64, 64)] * 4)
    run = run_tool(folder, "train", "--do_eval", "--save_interval", 2, "--use_ema", protected=False)
    assert run.status == 0, run.err
    return folder, re.search(r"Total Flops: \d+", run.out)[0]


@pytest.mark.parametrize(
    "start",
    [
        "paddle_memsafe.enable(recompute=True, log_dir='logs')",
        pytest.param(
            "paddle_memsafe.MemSafeCallback(recompute=True, log_dir='logs').attach('PaddleSeg')", marks=pytest.mark.slow
        ),
    ],
    ids=["enable", "callback"],
)
def test_recompute_gives_stocks_weights_and_is_recorded(stock, tmp_path, start):
    write_project(tmp_path, train=[(64, 64)] * 4)
    script = f"import runpy, seg_tool, paddle_memsafe\n{start}\nrunpy.run_module('seg_tool', run_name='__main__')"
    run = python("-c", script, *TRAIN, "--save_interval", 2, "--use_ema", cwd=tmp_path)
    assert run.status == 0, run.err
    assert are_same(stock[0] / "output/iter_4", tmp_path / "output/iter_4")
    assert stock[1] in run.out
    assert "unprotected" not in run.err
    assert "preflight: 5 samples" in run.err
    assert "recompute" in json.dumps(lines(tmp_path / "logs", "setup")[-1]["guards_in_place"])
    steps = lines(tmp_path / "logs", "step")
    assert [(step["phase"], step["epoch"]) for step in steps] == [
        (phase, epoch) for epoch in (1, 2) for phase in ("train", "train", "eval", "eval")
    ]
    assert steps[0]["shape"] == [2, 3, 64, 64]
    assert all(name.endswith(".png") for step in steps for name in step["samples"])


@pytest.mark.slow
def test_a_failed_validation_is_rescued_and_the_best_model_stays(tmp_path):
    failed = run_scripted(tmp_path, [0.5, 0.5, 0.1, 0.1, "memory", 0.2, 0.6], args=["--use_ema"])
    assert (failed.status, (tmp_path / "output/iter_3").exists()) == (1, False)
    command = re.search(r"resume it: (.*memsafe_rescue_iter_2)\n", failed.err)[1]
    assert not are_same(tmp_path / "output/iter_2", tmp_path / "output/memsafe_rescue_iter_2")  # it has the third step
    resumed = paste(command, tmp_path)
    assert resumed.status == 0, resumed.err
    assert "The model with the best validation mIoU (0.5000) was saved at iter 1" in resumed.out
    assert "EMA model with the best validation mIoU (0.6000) was saved at iter 3" in resumed.out
    assert are_same(tmp_path / "output/best_model", tmp_path / "output/iter_1")
    assert not are_same(tmp_path / "output/best_model", tmp_path / "output/iter_3")


@pytest.mark.slow
def test_restarts_after_a_kill_and_a_shortage(tmp_path):
    run = run_scripted(tmp_path, [0.5, "kill", 0.1, "memory", 0.2], "--restarts", "2")
    assert run.status == 0, run.err
    assert "output/iter_1, after 1 finished iteration" in run.err
    assert "output/memsafe_rescue_iter_2, after 2 finished iterations" in run.err
    assert are_same(tmp_path / "output/best_model", tmp_path / "output/iter_1")
    assert not are_same(tmp_path / "output/best_model", tmp_path / "output/iter_3")


@pytest.mark.slow
@pytest.mark.card
def test_offloading_gives_stocks_weights_on_a_card_where_stock_fails(tmp_path):
    write_project(tmp_path, "UNet", train=[(96, 96)] * 4, batch_size=4, iters=2)
    on_card = ["train", "--device", "gpu"]
    assert run_tool(tmp_path, *on_card, "--save_dir", "roomy", protected=False, card=2 * GIB).status == 0
    assert "MemoryError" in run_tool(tmp_path, *on_card, protected=False, card=330 * MIB).err
    run = run_tool(tmp_path, *on_card, card=330 * MIB)
    assert (run.status, "wait in host memory" in run.err) == (0, True), run.err
    assert are_same(tmp_path / "roomy/iter_2", tmp_path / "output/iter_2")
    assert codes(as_json("report", tmp_path / "output/memsafe")) == []


def dry_run(folder, budget, *args):
    run = python(*CLI, "dry-run", "--budget", budget, "--json", "-", TOOL, *TRAIN, *args, cwd=folder, cap=3 * GIB)
    assert run.status in (0, 1), run.err
    assert not (folder / "output").exists()
    return json.loads(run.out)


@pytest.mark.slow
def test_dry_run_gives_a_batch_in_paddlesegs_flags(tmp_path):
    write_project(tmp_path, val=[(64, 64), (96, 128)], train=[(128, 128)] * 4, batch_size=32, iters=1)
    found = dry_run(tmp_path, "135MiB", "--opts", "lr_scheduler.learning_rate=0.32")
    largest = found["train"]["largest_batch_size"]
    assert 0 < largest < 32
    assert only(found, "batch-too-large")["fix"].endswith(
        f"--opts lr_scheduler.learning_rate={largest / 100} --batch_size={largest}"
    )
    assert (found["eval"]["measured"], found["eval"]["sample"]) == (True, "data/val/1.png")


@pytest.mark.slow
def test_dry_run_offers_windows_for_a_transformer(tmp_path):
    write_project(tmp_path, "SegFormer", val=[(512, 768)], train=[(256, 256)] * 2, batch_size=1, iters=1)
    refused = only(dry_run(tmp_path, "120MiB"), "input-too-large")
    assert (refused["severity"], "Sliding windows of 256x256 fit" in refused["message"]) == ("error", True)
    run = paste(refused["fix"].replace(" run ", " run --set budget=80MiB ", 1), tmp_path)
    assert (run.status, (tmp_path / "output/best_model").exists()) == (0, True), run.err


LATE = """
import sys, seg_tool, paddle_memsafe
kept = [seg_tool.train]
paddle_memsafe.enable()
seg_tool.main(sys.argv[1:])
print("NEXT", file=sys.stderr)
seg_tool.train = kept[0]
seg_tool.main(sys.argv[1:])
"""


def test_a_train_that_was_imported_before_enable(tmp_path):
    """A module's copy is replaced. One in a list cannot be, so the user is told."""
    write_project(tmp_path, iters=2)
    (tmp_path / "main.py").write_text(LATE)
    run = python("main.py", "train", "--config", "job.yml", cwd=tmp_path, cap=3 * GIB)
    assert run.status == 0, run.err
    assert [part.count("warning: unprotected") for part in run.err.split("NEXT")] == [0, 1]
    assert [start["source"] for start in lines(tmp_path / "output/memsafe", "start")] == ["PaddleSeg"]
