"""Which fixes offer `--restarts`, and that a pasted command keeps the user's own."""

from dataclasses import replace

import pytest

from paddle_memsafe.diagnose.causes import explain_shortage
from paddle_memsafe.diagnose.commands import RunCommand, typed_command
from paddle_memsafe.diagnose.deaths import process_killed, worker_killed
from paddle_memsafe.diagnose.evidence import Evidence
from paddle_memsafe.diagnose.leaks import leak_finding
from paddle_memsafe.diagnose.trends import Growth
from paddle_memsafe.terms import Series

WORDS = ["tools/train.py", "-c", "a.yml"]
TRAINING = replace(Evidence.of_process("PaddleOCR", WORDS), phase="train", steps_done=900)
LEAK = leak_finding(Growth(Series.RSS, 1 << 20, 200))


def fixes(evidence):
    killed, leaked = process_killed(evidence, None, {}, 9), explain_shortage(replace(evidence, leak=LEAK))
    return [killed.fix, leaked.fix, worker_killed(evidence, 7, 9).fix]


def test_a_kill_or_a_leak_offers_restarts():
    assert all(fix.endswith("paddle-memsafe run --restarts 3 tools/train.py -c a.yml") for fix in fixes(TRAINING))


@pytest.mark.parametrize(
    "change",
    [
        {"steps_done": 2},
        {"source": "watch", "command": RunCommand(["mine.py"])},
        {"phase": "eval", "command": RunCommand(["tools/eval.py", "-c", "a.yml"])},
        {"command": RunCommand(WORDS, restarts=1)},
    ],
)
def test_not_where_they_would_change_nothing(change):
    assert not any("--restarts" in fix for fix in fixes(replace(TRAINING, **change)))


@pytest.mark.parametrize("flag", ["--restarts 2", "--restarts=2"])
def test_a_logged_command_keeps_its_restarts(flag):
    command = typed_command(f"$ paddle-memsafe run {flag} --set paste=rle tools/train.py -c a.yml\n")
    assert command.line() == "paddle-memsafe run --restarts 2 --set paste=rle tools/train.py -c a.yml"
    assert "--restarts" not in command.line("dry-run")
