"""Fixes in the words of the program that failed. A command stands at the end of its line, ready to be pasted."""

from __future__ import annotations

import re

from ..terms import DeviceKind, Phase, Protection
from ..trainers.cases import choices, offer
from .cases import case_of, dry_run, find_outliers, list_largest
from .evidence import Evidence
from .reruns import command_of, is_called_from_python, with_flags, with_guard, with_options, with_restarts, with_setting

__all__ = [
    "CHECK_THE_INSTALL",
    "FIRST_STEPS",
    "GUARD_A_PIPELINE",
    "TAKE_TURNS",
    "choices",
    "dry_run",
    "fewer_workers",
    "find_outliers",
    "list_largest",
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
GUARD_A_PIPELINE = (
    "For PaddleOCR or PaddleX, paddle_memsafe.enable() runs a large page in bands, or refuses it in time."
)
TAKE_TURNS = "Requests that run at once add up. Send one at a time, or have them queue with paddle_memsafe.enable()."


def restart_by_itself(evidence: Evidence) -> str | None:
    """None for a training that fails in its first steps, since a restart would fail there again."""
    if evidence.phase == Phase.TRAIN and evidence.steps_done is not None and evidence.steps_done <= FIRST_STEPS:
        return None
    return offer("To have the training resume by itself, once it has saved an epoch", with_restarts(evidence))


def record_next_run(evidence: Evidence) -> str:
    if evidence.setup and evidence.setup.settings.get("monitor") == "true":
        return 'This run was recorded. The line "recording to" in its log names the FILE: paddle-memsafe report FILE'
    if is_called_from_python(evidence) and not (evidence.command or evidence.program.has_own_engine):
        return "Call paddle_memsafe.enable() before the models are loaded, and the next run is recorded."
    command = command_of(evidence)
    return f"To record the next run: {command.with_setting('monitor', 'true') if evidence.setup else command.line()}"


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
    size = evidence.batch_size
    if size == 1:
        return "Lower the training input size, since the batch is already 1."
    half = size // 2 if size else "N"
    purpose = f"Try a batch of {half}" if size else "Lower the batch size"
    if evidence.program.batch is None:
        return f"{purpose}."
    batch = evidence.program.batch(case_of(evidence))
    purpose += batch.remark
    return offer(purpose, _with_value(evidence, batch.key, half)) or f"{purpose}."


def with_amp(evidence: Evidence) -> str | None:
    if not evidence.on_gpu or evidence.config.get("use_amp") == "True":
        return None
    if evidence.program.amp is None:
        return "Turn on AMP, if it is off."
    return offer("Turn on AMP", _with_value(evidence, *evidence.program.amp))


def smaller_eval_batch(evidence: Evidence, size: int) -> str:
    """Half of a batch of evaluation or inference."""
    purpose = f"Lower the {evidence.phase} batch size to {size // 2}"
    key = evidence.program.eval_batch_keys.get(str(evidence.phase))
    lowered = offer(purpose, _with_value(evidence, key, size // 2)) if key else None
    return choices(lowered or f"{purpose}.", list_largest(evidence))


def fewer_workers(evidence: Evidence) -> str | None:
    """None if the loader has one worker or none."""
    if evidence.config.get("workers") in ("0", "1"):
        return None
    program = evidence.program
    key = program.worker_key
    if key is None:
        return "Run again with one worker"
    command = command_of(evidence)
    given = command.value_of(key) or command.options(program.option_flags).get(key)
    if given == "0" or (given is None and evidence.command and not program.has_workers_by_default):
        return None
    return _with_value(evidence, key, 1)


def without_shared_memory(evidence: Evidence) -> str | None:
    """How to run with the toolkit, whose Paddle loaders need no room in /dev/shm. None if it was on, or cannot help."""
    text = f"{evidence.trace}{evidence.other_text}"
    if evidence.program.framework == "torch" or re.search(r"[/\\]torch[/\\_]", text):
        return None
    command = command_of(evidence)
    settings = evidence.setup.settings if evidence.setup else command.settings
    if settings.get("enable") == "false":
        return with_setting(evidence, "enable", "true")
    return None if evidence.setup or evidence.live or command.was_protected else command.line()


def smaller_input(evidence: Evidence) -> str:
    """For an evaluation or inference input that does not fit."""
    if evidence.program.smaller_input:
        return evidence.program.smaller_input(case_of(evidence))
    advice = None
    if evidence.in_guarded_trainer:
        advice = offer("Run large images in bands", with_guard(evidence, Protection.LARGE_INPUTS))
        advice = advice or "Lower the image size in the config's transforms for evaluation and inference."
    elif evidence.failed_inside_a_guard or evidence.source == "inference":
        advice = "Scale the input down before the call, or free some memory."
    elif evidence.trace.mentions("paddle(?!_memsafe)"):
        return choices(
            list_largest(evidence), "To evaluate them exactly in less memory, call paddle_memsafe.protect(model)."
        )
    else:
        advice = "Scale the input down, or pass fewer inputs at a time."
    return choices(advice, list_largest(evidence))


def _with_value(evidence: Evidence, key: str, value: object) -> str | None:
    return with_flags(evidence, {key: str(value)}) if key.startswith("--") else with_options(evidence, {key: value})
