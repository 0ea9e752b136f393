"""A kill that was seen live gets advice for the program that was killed."""

import pytest

from paddle_memsafe.diagnose.deaths import process_killed, worker_killed
from paddle_memsafe.diagnose.evidence import Evidence
from paddle_memsafe.records.lines import Step

COMMAND = ["tools/train.py", "-c", "my.yml"]


def killed(source, step, oom_kills=1):
    return process_killed(Evidence.of_process(source, COMMAND, step), step, {}, 9, oom_kills).for_command(COMMAND)


@pytest.mark.parametrize(
    ("source", "step", "first_check", "workers"),
    [
        ("PaddleDetection", 2, "paddle-memsafe dry-run tools/train.py -c my.yml", "-o worker_num=1"),
        ("PaddleOCR", 900, "paddle-memsafe scan -c my.yml", "-o Train.loader.num_workers=1"),
        ("MMEngine", 900, "paddle-memsafe scan --images DIR --labels FILE", "train_dataloader.num_workers=1"),
        ("watch", 900, "paddle-memsafe scan --images DIR", "one worker"),
    ],
)
def test_the_checks_suit_the_trainer_and_the_step(source, step, first_check, workers):
    checks = [suspect.check for suspect in killed(source, Step("train", step)).suspects]
    assert checks[0] == first_check
    assert any(check.endswith(workers) for check in checks)


def test_a_kill_that_was_not_the_kernels_gets_no_memory_causes():
    assert not killed("PaddleOCR", Step("train", 900), oom_kills=0).suspects


def test_only_a_trainer_with_a_config_is_told_to_scan_it():
    fixes = [worker_killed(Evidence.of_process(source, COMMAND), 1, 9).fix for source in ("PaddleOCR", "PyTorch")]
    assert ["scan -c" in fix for fix in fixes] == [True, False]
