"""PaddleSeg's fixes use its own flags, and each one changes something."""

import io
import shlex
from dataclasses import replace

import pytest

from paddle_memsafe.diagnose.advice import fewer_workers, smaller_input
from paddle_memsafe.diagnose.evidence import Evidence
from paddle_memsafe.diagnose.logs import diagnose_log
from paddle_memsafe.diagnose.logtext import skim
from paddle_memsafe.records.lines import Setup
from paddle_memsafe.settings import Settings
from paddle_memsafe.trainers.paddleseg.programs import noted_config
from tests.support.logs import gpu_error, trace

LARGE = gpu_error("3.000000GB", "14.000000GB", "1.700000GB")
REFUSED = "paddle_memsafe.errors.BudgetError: a.png needs an estimated 9 GiB and cannot run in bands\n"
TRAIN = ("tools/train.py main", "paddleseg/core/train.py train")
NETWORK = ("paddleseg/core/val.py evaluate", "paddleseg/models/unet.py forward")
FIRST_STEP = "---Config Information---\nbatch_size: 8\n"
PADDLEX = "main.py -c a.yaml -o Global.mode=train"


def fix_of(command, frames, error=LARGE, printed=""):
    log = f"$ {command}\n{printed}{trace(*frames)}{error}"
    return diagnose_log(skim(io.BytesIO(log.encode())))[0].fix


def pasted(fix, purpose):
    line = next(line for line in fix.splitlines() if purpose in line)
    return line[line.index("paddle-memsafe ") :]


def live(command, config):
    setup = Setup(protecting=True, settings=Settings().as_text(), typed=shlex.split(command), config=config)
    return Evidence.of_process("PaddleSeg", [], setup=setup)


def test_a_stock_validation_is_first_offered_the_guard():
    fix = fix_of("python tools/train.py --config a.yml --do_eval --opts iters=9", TRAIN + NETWORK)
    assert fix.splitlines()[0].endswith(
        "run --set oversize=auto tools/train.py --config a.yml --do_eval --opts iters=9"
    )
    assert fix.endswith("paddle-memsafe scan -c a.yml -o iters=9")


@pytest.mark.parametrize("error", [LARGE, REFUSED])
@pytest.mark.parametrize("script", ["val", "predict", "train"])
def test_windows_get_smaller_until_they_cannot_help(script, error):
    command, frames = f"paddle-memsafe run tools/{script}.py --config a.yml", (f"tools/{script}.py main", *NETWORK)
    for side in (512, 256, 128):
        fix = fix_of(command, frames, error)
        assert "sliding windows" in fix.splitlines()[0]
        command = pasted(fix, "sliding windows")
        assert command.count("crop_size") == 1
        assert (f"[{side},{side}]" if script == "train" else f"--crop_size {side} {side}") in command
    assert fix_of(command, frames, error).startswith("Scale the images down")


def test_windows_are_not_offered_for_the_steps_after_the_network():
    frames = ("tools/val.py main", "paddleseg/core/val.py evaluate", "paddleseg/utils/metrics.py calculate_area")
    assert "windows" not in fix_of("python tools/val.py --config a.yml", frames)


def test_the_window_of_the_printed_config_is_halved():
    printed = FIRST_STEP + "test_config:\n  crop_size:\n  - 512\n  - 512\n  is_slide: true\n"
    fix = fix_of("paddle-memsafe run tools/train.py --config a.yml", TRAIN + NETWORK, printed=printed)
    assert "test_config.crop_size=[256,256]" in fix


@pytest.mark.trainer
@pytest.mark.parametrize("block", [{}, {"test_config": {"aug_eval": True}}])
def test_paddleseg_takes_the_options_and_keeps_the_rest(block):
    from paddleseg.cvlibs.config import update_config_dict

    fix = smaller_input(live("tools/train.py --config a.yml --opts iters=9", noted_config(block)))
    words = shlex.split(pasted(fix, "sliding windows"))
    windows = {"is_slide": True, "crop_size": [512, 512], "stride": [256, 256]}
    expected = {"iters": 9, "test_config": {**block.get("test_config", {}), **windows}}
    assert update_config_dict(block, opts=words[words.index("--opts") + 1 :]) == expected


def test_a_script_of_the_users_own_gets_keywords():
    assert "is_slide=True, crop_size=(512, 512)" in smaller_input(live("mine.py", {}))


@pytest.mark.parametrize(
    ("command", "batch", "amp"),
    [
        ("tools/train.py --config a.yml --batch_size 8", "a.yml --batch_size=4", "--precision=fp16"),
        ("tools/train.py --config a.yml --opts batch_size=8", "--opts batch_size=4", "--precision=fp16"),
        (PADDLEX, "-o Train.batch_size=4", "-o Train.amp=O1"),
    ],
)
def test_a_smaller_batch_and_amp(command, batch, amp):
    fix = fix_of(f"python {command}", TRAIN, printed=FIRST_STEP)
    assert pasted(fix, "Try a batch").endswith(batch)
    assert pasted(fix, "AMP").endswith(amp)


def test_paddlex_gets_a_config_with_windows():
    assert pasted(smaller_input(live(PADDLEX, {})), "windows").endswith(f"{PADDLEX} -o Train.basic_config_path=COPY")


def test_fewer_workers_only_where_there_are_several():
    evidence = replace(live("tools/train.py --config a.yml", {}), phase="train")
    assert fewer_workers(evidence) is None
    assert fewer_workers(live("tools/train.py --config a.yml --num_workers 4", {})).endswith("a.yml --num_workers=1")


@pytest.mark.parametrize(
    ("frames", "guess"),
    [
        (("tools/val.py main",), "tools/val.py --config CONFIG --model_path WEIGHTS --is_slide"),
        (TRAIN, "tools/train.py --config CONFIG --do_eval --opts"),
    ],
)
def test_a_log_without_its_command(frames, guess):
    assert guess in pasted(fix_of("ls", frames + NETWORK), "sliding windows")
