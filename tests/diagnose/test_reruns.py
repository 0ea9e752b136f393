"""A fix is the user's whole command, and never offers what is already on."""

import json
import shlex
import sys

import pytest

from tests.support.logs import EVAL, TRAIN, gpu_error, ppdet_steps, trace
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes, only

LARGE = gpu_error("3.000000GB", "14.000000GB", "1.700000GB")
OWN = "weights=mine.pdparams LearningRate.base_lr=0.5"
OCR_EVAL = trace("tools/eval.py <module>", "tools/program.py eval", "ppocr/modeling/necks/db_fpn.py forward")
GIB = 1 << 30


@pytest.fixture
def explained(tmp_path):
    def explain(log):
        (tmp_path / "log").write_text(log)
        return as_json("explain", tmp_path / "log")["findings"][0]

    return explain


def commands_in(finding):
    lines = [*finding["fix"].splitlines(), *(suspect["check"] for suspect in finding.get("suspects", []))]
    return [line[line.index("paddle-memsafe ") :] for line in lines if "paddle-memsafe " in line]


def first_steps(typed):
    start = "Finish loading model weights\n"
    return f"{typed}\n{start}batch_size: 8\n{trace('tools/train.py <module>', *TRAIN)}{LARGE}"


@pytest.mark.parametrize(
    ("options", "merged"),
    [
        (f"-o {OWN}", f"-o {OWN} TrainReader.batch_size=4"),
        (f"-o {OWN} --eval", f"-o {OWN} TrainReader.batch_size=4 --eval"),
        (f"--opt TrainReader.batch_size=8 {OWN}", f"--opt {OWN} TrainReader.batch_size=4"),
        ("--opt=epoch=3", "--opt epoch=3 TrainReader.batch_size=4"),
        ("--eval", "--eval -o TrainReader.batch_size=4"),
    ],
)
def test_an_option_joins_the_users_own(explained, options, merged):
    commands = commands_in(explained(first_steps(f"python tools/train.py -c job.yml {options}")))
    assert commands == [
        f"paddle-memsafe run --set offload=auto tools/train.py -c job.yml {options}",
        f"paddle-memsafe run tools/train.py -c job.yml {merged}",
        f"paddle-memsafe run tools/train.py -c job.yml {options} --amp",
        f"paddle-memsafe dry-run tools/train.py -c job.yml {options}",
    ]


def test_paddlex_gets_its_own_key_and_a_flag_for_each(explained):
    typed = "main.py -c det.yaml -o Global.mode=train -o Global.device=gpu:0"
    log = first_steps(f"python {typed}").replace("in <module>", "in main")
    assert f"paddle-memsafe run {typed} -o Train.batch_size=4" in commands_in(explained(log))
    assert "--amp" not in explained(log)["fix"]


def test_a_script_that_starts_the_trainer_gets_no_option(explained):
    fix = explained(first_steps("python sweep.py --fast").replace("in <module>", "in main"))["fix"]
    assert ("set TrainReader.batch_size to 4 in the trainer's config" in fix, " -o " in fix) == (True, False)


def test_without_the_command_the_reader_is_told_where_the_option_goes(explained):
    assert "-o TrainReader.batch_size=4\nPut your own options after that same -o" in explained(first_steps(""))["fix"]


def test_the_checks_of_a_kill_keep_the_options(explained):
    commands = commands_in(explained(f"python tools/train.py -c job.yml -o {OWN}\n{ppdet_steps(100)}Killed\n"))
    assert f"paddle-memsafe scan -c job.yml -o {OWN}" in commands
    assert f"paddle-memsafe run tools/train.py -c job.yml -o {OWN} worker_num=1" in commands


@pytest.mark.parametrize(
    ("typed", "never"),
    [
        ("python tools/train.py -c job.yml --amp", "AMP"),
        ("paddle-memsafe run --set recompute=true tools/train.py -c job.yml", "same weights"),
        ("[memsafe] active for PaddleDetection: paste=rle, oversize=auto, recompute=true", "same weights"),
    ],
)
def test_a_training_is_not_offered_what_it_has(explained, typed, never):
    assert never in explained(first_steps("python tools/train.py -c job.yml"))["fix"]
    assert never not in explained(first_steps(typed))["fix"]


@pytest.mark.parametrize("workers", [0, 1])
def test_one_worker_is_not_offered_to_a_loader_that_has_no_more(explained, workers):
    finding = explained(f"python tools/train.py -c job.yml -o worker_num={workers}\n{ppdet_steps(100)}Killed\n")
    assert "loader worker" not in json.dumps(finding)


@pytest.mark.parametrize(
    ("before", "is_offered"),
    [
        ("", True),
        ("[memsafe] active for PaddleOCR: oversize=off, targets=bounded\n", True),
        ("[memsafe] active for PaddleOCR: oversize=auto, targets=bounded\n", False),
        ("paddle-memsafe run tools/eval.py -c job.yml\n", False),
        ("python tools/eval.py -c configs/e2e/e2e_r50_vd_pg.yml\n", False),
    ],
)
def test_oversize_is_offered_only_where_it_would_act(explained, before, is_offered):
    assert ("oversize=auto" in explained(before + OCR_EVAL + LARGE)["fix"]) == is_offered


def test_a_paste_that_the_guard_did_not_cover(explained):
    frames = trace("tools/train.py <module>", *EVAL, "ppdet/modeling/post_process.py paste_mask")
    finding = explained(f"[memsafe] active for PaddleDetection: paste=rle, oversize=auto\n{frames}{LARGE}")
    assert ("paste=rle" in finding["fix"], "keep_top_k" in finding["fix"]) == (False, True)
    assert "No guard covers the code that failed" in finding["message"]


def test_a_fix_that_the_log_quotes_is_not_taken_for_the_command(explained):
    frames = trace("tools/train.py <module>", *EVAL, "ppdet/modeling/post_process.py paste_mask")
    cure = "paddle-memsafe run --set paste=rle tools/train.py -c job.yml"
    log = f"{cure.replace('rle', 'off')}\n[memsafe] error: oom\n  Fix: {cure}\n{frames}{LARGE}"
    assert explained(log)["fix"] == cure


def test_flags_of_an_inference_script(explained):
    typed = "tools/infer/predict_system.py --image_dir=scans"
    frames = trace("tools/infer/predict_system.py <module>", "tools/infer/predict_det.py predict")
    smaller = f"paddle-memsafe run {typed} --det_limit_side_len=960 --det_limit_type=max"
    assert commands_in(explained(f"python {typed} --det_limit_side_len 4000\n{frames}{LARGE}"))[0] == smaller
    assert commands_in(explained(f"{smaller}\n{frames}{LARGE}"))[0] == smaller.replace("960", "640")


def test_the_choice_of_a_card_and_a_quoted_backslash_stay(explained):
    fix = explained(first_steps("$ CUDA_VISIBLE_DEVICES=3 python tools/train.py -c job.yml -o 'k=\\d+'"))["fix"]
    assert "CUDA_VISIBLE_DEVICES=3 paddle-memsafe run tools/train.py -c job.yml -o 'k=\\d+' TrainReader" in fix


def test_a_live_fix_keeps_the_choice_of_a_card(tmp_path):
    refused = "raise paddle_memsafe.BudgetError('no', device='cpu', needed=2, budget=1, refusal='not-allowed')"
    (tmp_path / "s.py").write_text(f"import paddle_memsafe\nwith paddle_memsafe.watch(): {refused}")
    shell = "import os, subprocess, sys; subprocess.run(sys.argv[1:], env={**os.environ, 'CUDA_VISIBLE_DEVICES': '3'})"
    run = python("-c", shell, sys.executable, *CLI, "run", "s.py", cwd=tmp_path)
    assert "Fix: CUDA_VISIBLE_DEVICES=3 paddle-memsafe run --set oversize=auto s.py" in run.err


SERVICE = """
import time, numpy, paddle_memsafe
from paddle_memsafe.runtime.service import service
paddle_memsafe.enable()
def call(name, size, seconds=0):
    with service().call():
        service().note_file(name)
        service().begin_step([1, 3, 64, 64])
        held = numpy.ones(size, numpy.uint8)
        time.sleep(seconds)
        {}
for _ in range(60):
    call("up loads/small.png", 1 << 10)
call("up loads/large.png", 600 << 20, 0.5)
"""


def test_a_spike_in_a_service_names_its_folder(tmp_path):
    (tmp_path / "s.py").write_text(SERVICE.format("del held"))
    assert python("s.py", cwd=tmp_path, cap=2 * GIB).status == 0
    (command,) = commands_in(only(as_json("report", tmp_path), "spike"))
    assert shlex.split(command) == ["paddle-memsafe", "scan", "--images", "up loads"]


FATAL = """
import time, numpy, paddle_memsafe
def evaluate(size):
    held = numpy.ones(size, numpy.uint8)
    time.sleep(size / (1 << 30))
    try:
        numpy.ones(size * 8, numpy.uint8)
    finally:
        del held
with paddle_memsafe.watch() as run:
    for size in [1 << 10] * 60 + [600 << 20]:
        run.step("eval", "a.png")
        evaluate(size)
"""


def test_a_rise_that_was_fatal_is_no_spike_and_needs_a_fix(tmp_path):
    (tmp_path / "s.py").write_text(FATAL)
    run = python(*CLI, "run", "s.py", cwd=tmp_path, cap=2 * GIB)
    output = as_json("report", tmp_path)
    assert (run.status, codes(output)) == (1, ["oom", "unprotected"])
    assert "None is needed" not in json.dumps(output) + run.err
