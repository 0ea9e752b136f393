"""Fixes in the words of the program that failed. A command stands at the end of its line, ready to be pasted."""

from __future__ import annotations

import ntpath
import posixpath
import re
from collections.abc import Mapping

from ..terms import DeviceKind, Phase, Protection
from .evidence import Evidence
from .frames import Program, is_recognising
from .reruns import (
    CALLED_FROM_PYTHON,
    command_of,
    is_paddleocr_command,
    with_flags,
    with_guard,
    with_options,
    with_restarts,
    with_setting,
)

__all__ = [
    "CHECK_THE_INSTALL",
    "FIRST_STEPS",
    "FREE_THE_CARD",
    "choices",
    "dry_run",
    "fewer_workers",
    "find_outliers",
    "lower_batch",
    "offer",
    "record_next_run",
    "restart_by_itself",
    "smaller_batch",
    "smaller_eval_batch",
    "smaller_input",
    "with_amp",
    "without_shared_memory",
]

CHECK_THE_INSTALL = 'python -c "import paddle; paddle.utils.run_check()"'
FIRST_STEPS = 20
"""A training that fails by this step has not shown that an ordinary batch fits."""
FREE_THE_CARD = "nvidia-smi, then stop the others or choose a free card with CUDA_VISIBLE_DEVICES."
_DETECTOR_FRAME = re.compile(r"predict_det\.py|text_detection")
_USUAL_SIDE = 960
_SMALLER_PAGES = {
    Program.OCR_API: {"det_limit_side_len": "SIDE", "det_limit_type": "max"},
    Program.OCR_PIPELINE: {"text_det_limit_side_len": "SIDE", "text_det_limit_type": "max"},
    Program.OCR_SCRIPT: {"det_limit_side_len": "SIDE", "det_limit_type": "max"},
}
_FEWER_LINES = {
    Program.OCR_API: {"rec_batch_num": "1"},
    Program.OCR_PIPELINE: {"text_recognition_batch_size": "1"},
    Program.OCR_SCRIPT: {"rec_batch_num": "1"},
}
# A key of the trainer's config, or a flag of its script.
_BATCH_KEYS = {
    Program.DET_TRAINER: "TrainReader.batch_size",
    Program.OCR_TRAINER: "Train.loader.batch_size_per_card",
    Program.SEG: "--batch_size",
    Program.OPENMMLAB: "train_dataloader.batch_size",
}
_EVAL_BATCH_KEYS = {
    (Program.DET_TRAINER, Phase.EVAL.value): "EvalReader.batch_size",
    (Program.DET_TRAINER, Phase.PREDICT.value): "TestReader.batch_size",
    (Program.OCR_TRAINER, Phase.EVAL.value): "Eval.loader.batch_size_per_card",
    (Program.DET_DEPLOY, Phase.PREDICT.value): "--batch_size",
}
_WORKER_KEYS = {
    Program.DET_TRAINER: "worker_num",
    Program.OCR_TRAINER: "Train.loader.num_workers",
    Program.SEG: "--num_workers",
    Program.OPENMMLAB: "train_dataloader.num_workers",
}
_AMP = {
    Program.DET_TRAINER: ("--amp", ""),
    Program.OCR_TRAINER: ("Global.use_amp", "true"),
    Program.SEG: ("--precision", "fp16"),
    Program.OPENMMLAB: ("--amp", ""),
}


def offer(purpose: str, how: str | None) -> str | None:
    """One choice of a fix, or None if there is no way to make it."""
    return how and f"{purpose}: {how}"


def choices(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


def dry_run(evidence: Evidence) -> str:
    return command_of(evidence).line("dry-run")


def restart_by_itself(evidence: Evidence) -> str | None:
    """None for a training that fails in its first steps, since a restart would fail there again."""
    if evidence.phase == Phase.TRAIN and evidence.steps_done is not None and evidence.steps_done <= FIRST_STEPS:
        return None
    return offer("To have the training resume by itself, once it has saved an epoch", with_restarts(evidence))


def record_next_run(evidence: Evidence) -> str:
    if evidence.setup and evidence.setup.settings.get("monitor") == "true":
        return 'This run was recorded. The line "recording to" in its log names the FILE: paddle-memsafe report FILE'
    if evidence.program in CALLED_FROM_PYTHON and not evidence.command:
        return "Call paddle_memsafe.enable() before the models are loaded, and the next run is recorded."
    command = command_of(evidence)
    return f"To record the next run: {command.with_setting('monitor', 'true') if evidence.setup else command.line()}"


def find_outliers(evidence: Evidence) -> str:
    """The `scan` command for this program's data."""
    if evidence.program is Program.OPENMMLAB:
        return "paddle-memsafe scan --images DIR --labels FILE"
    if evidence.in_guarded_trainer and evidence.phase != Phase.PREDICT:
        return "paddle-memsafe scan -c CONFIG"
    is_path = isinstance(evidence.sample, str) and "://" not in evidence.sample
    paths = ntpath if evidence.shell.is_on_windows else posixpath
    folder = paths.dirname(str(evidence.sample)) if is_path else ""
    return evidence.shell.line(["paddle-memsafe", "scan", "--images", folder or "DIR"])


def smaller_batch(evidence: Evidence) -> str:
    """For a training step that does not fit. The choice that changes no result comes first."""
    if not evidence.in_guarded_trainer:
        return choices(lower_batch(evidence), with_amp(evidence))
    kept = f"a batch of {evidence.batch_size}" if evidence.batch_size else "the batch"
    is_on_card = evidence.shortage.device is DeviceKind.GPU
    offloading = with_guard(evidence, Protection.OFFLOAD) if is_on_card else None
    return choices(
        offer(f"To keep {kept}, with the same weights", offloading or with_guard(evidence, Protection.RECOMPUTE)),
        lower_batch(evidence),
        with_amp(evidence),
        f"To measure the largest batch that fits: {dry_run(evidence)}",
    )


def lower_batch(evidence: Evidence) -> str:
    """Half of the training batch."""
    size, key = evidence.batch_size, _BATCH_KEYS.get(evidence.program)
    if size == 1:
        return "Lower the training input size, since the batch is already 1."
    half = size // 2 if size else "N"
    purpose = f"Try a batch of {half}" if size else "Lower the batch size"
    if "first_bs" in evidence.config:
        key = "Train.sampler.first_bs"
    elif evidence.program is Program.OCR_TRAINER and not evidence.config and not evidence.live:
        purpose += " (with Train.sampler.first_bs, if the config has a sampler)"
    return (offer(purpose, _with_value(evidence, key, half)) if key else None) or f"{purpose}."


def with_amp(evidence: Evidence) -> str | None:
    if not evidence.on_gpu or evidence.config.get("use_amp") == "True":
        return None
    if evidence.program not in _AMP:
        return "Turn on AMP, if it is off."
    return offer("Turn on AMP", _with_value(evidence, *_AMP[evidence.program]))


def smaller_eval_batch(evidence: Evidence, size: int) -> str:
    """Half of a batch of evaluation or inference."""
    purpose = f"Lower the {evidence.phase} batch size to {size // 2}"
    key = _EVAL_BATCH_KEYS.get((evidence.program, str(evidence.phase)))
    lowered = offer(purpose, _with_value(evidence, key, size // 2)) if key else None
    return choices(lowered or f"{purpose}.", _list_largest(evidence))


def fewer_workers(evidence: Evidence) -> str | None:
    """None if the loader has one worker or none."""
    if evidence.config.get("workers") in ("0", "1"):
        return None
    key = _WORKER_KEYS.get(evidence.program)
    if key is None:
        return "Run again with one worker"
    command = command_of(evidence)
    return None if "0" in (command.option(key), command.value_of(key)) else _with_value(evidence, key, 1)


def without_shared_memory(evidence: Evidence) -> str | None:
    """How to run with the toolkit, whose Paddle loaders need no room in /dev/shm. None if it was on, or cannot help."""
    if evidence.program is Program.OPENMMLAB or re.search(r"[/\\]torch[/\\_]", evidence.frames + evidence.other_text):
        return None
    command = command_of(evidence)
    settings = evidence.setup.settings if evidence.setup else command.settings
    if settings.get("enable") == "false":
        return with_setting(evidence, "enable", "true")
    return None if evidence.setup or evidence.live or command.was_protected else command.line()


def smaller_input(evidence: Evidence) -> str:
    """For an evaluation or inference input that does not fit."""
    program = evidence.program
    if program in _SMALLER_PAGES:
        return _smaller_ocr_input(evidence)
    advice = None
    if program is Program.SEG:
        advice = _sliding_window(evidence)
    elif program is Program.DET_DEPLOY:
        advice = "Lower target_size of the Resize step in the model's infer_cfg.yml."
        if command_of(evidence).value_of("--batch_size") is not None:
            advice = choices(offer("Take one image at a time", _with_value(evidence, "--batch_size", 1)), advice)
    elif program is Program.PADDLEX_INFERENCE:
        advice = "Scale the images down before the call, and set batch_size: 1 in the pipeline's config."
    elif program is Program.OPENMMLAB:
        advice = "Lower the scale of Resize in the test pipeline, and set the loader's batch size to 1."
    elif evidence.in_guarded_trainer:
        advice = offer("Run large images in bands", with_guard(evidence, Protection.LARGE_INPUTS))
        advice = advice or "Lower the image size in the config's transforms for evaluation and inference."
    elif evidence.failed_inside_a_guard or evidence.source == "inference":
        advice = "Scale the input down before the call, or free some memory."
    elif "paddle" in evidence.frames.replace("paddle_memsafe", ""):
        return choices(
            _list_largest(evidence), "To evaluate them exactly in less memory, call paddle_memsafe.protect(model)."
        )
    return choices(advice, _list_largest(evidence))


def _list_largest(evidence: Evidence) -> str:
    return f"To list the largest images: {find_outliers(evidence)}"


def _with_value(evidence: Evidence, key: str, value: object) -> str | None:
    return with_flags(evidence, {key: str(value)}) if key.startswith("--") else with_options(evidence, {key: value})


def _sliding_window(evidence: Evidence) -> str:
    """PaddleSeg's training script has no flag for it."""
    if evidence.is_training_run or "train.py" in evidence.frames or not evidence.phase:
        return "Evaluate in windows. Add to the config: test_config: {is_slide: true, crop_size: [512, 512], stride: [256, 256]}"
    given = command_of(evidence).value_of("--crop_size") or ""
    side = min(512, int(given) // 2) if given.isdigit() and "--is_slide" in evidence.words else 512
    flags = {"--is_slide": "", "--crop_size": f"{side} {side}", "--stride": f"{side // 2} {side // 2}"}
    return f"Evaluate in windows: {with_flags(evidence, flags)}"


def _smaller_ocr_input(evidence: Evidence) -> str:
    program, guard = evidence.program, with_guard(evidence, Protection.LARGE_INPUTS)
    if guard and not evidence.command and program is not Program.OCR_SCRIPT and not evidence.setup:
        guard = "call paddle_memsafe.enable() before the models are loaded."
    if is_recognising(evidence.frames):
        fewer = offer("Read one line at a time", _with_keywords(evidence, _FEWER_LINES[program]))
        lines = choices(fewer, offer("Have only the long lines read by themselves", guard))
        return lines or "Cut very long lines into parts, or free some memory."
    side = _smaller_side(evidence)
    keywords = {key: value.replace("SIDE", str(side)) for key, value in _SMALLER_PAGES[program].items()}
    smaller = offer(f"Scale pages down, to {side} px or less", _with_keywords(evidence, keywords))
    if evidence.setup and evidence.frames and not _DETECTOR_FRAME.search(evidence.frames):
        smaller = None  # the model that failed is another, which those keywords do not reach
    lines = choices(smaller, offer("Have large pages run in bands", guard))
    return lines or "Scale the image down before the call, or free some memory."


def _smaller_side(evidence: Evidence) -> int:
    """Less than the longest side that the network is known to have been given."""
    side_flag, type_flag = (f"--{key}" for key in _SMALLER_PAGES[evidence.program])
    command = command_of(evidence)
    limit, default_type = command.value_of(side_flag) or "", "min" if "text_" in side_flag else "max"
    is_upper_limit = limit.isdigit() and (command.value_of(type_flag) or default_type) == "max"
    longest = max(evidence.shape[-2:]) if evidence.shape else int(limit) if is_upper_limit else None
    return _USUAL_SIDE if longest is None or longest > _USUAL_SIDE else max(32, longest // 48 * 32)


def _with_keywords(evidence: Evidence, keywords: Mapping[str, str]) -> str | None:
    """For `PaddleOCR()`, or as flags for a command."""
    if evidence.program is Program.OCR_SCRIPT or is_paddleocr_command(evidence):
        return with_flags(evidence, {f"--{key}": value for key, value in keywords.items()})
    values = (f"{key}={value}" if value.isdigit() else f'{key}="{value}"' for key, value in keywords.items())
    return f"PaddleOCR({', '.join(values)})"
