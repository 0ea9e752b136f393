"""What `diagnose` knows of PaddleSeg."""

from __future__ import annotations

from ...words import NO_CONFIG
from ..cases import Case, choices
from ..programs import BatchKey, LogSigns, Program, Programs

__all__ = ["PROGRAMS"]


def _sliding_window(case: Case) -> str:
    """The training script has no flag for it."""
    if case.is_training_run or case.trace.has(file=r"train\.py") or not case.phase:
        return "Evaluate in windows. Add to the config: test_config: {is_slide: true, crop_size: [512, 512], stride: [256, 256]}"
    given = case.command.value_of("--crop_size") or ""
    side = min(512, int(given) // 2) if given.isdigit() and "--is_slide" in case.words else 512
    flags = {"--is_slide": "", "--crop_size": f"{side} {side}", "--stride": f"{side // 2} {side // 2}"}
    return f"Evaluate in windows: {case.command.with_flags(flags)}"


_TRAINER = Program(
    "PaddleSeg",
    signs=r"paddleseg/|PaddleSeg[^/\s]{0,80}/(tools/)?(train|val|predict)\.py|\[TRAIN\] epoch: |(?m:^)val_dataset:",
    config_words=("--config", NO_CONFIG),
    batch=lambda case: BatchKey("--batch_size"),
    worker_key="--num_workers",
    amp=("--precision", "fp16"),
    smaller_input=lambda case: choices(_sliding_window(case), case.command.list_largest()),
)
_LOG = LogSigns(
    evaluating=("Start evaluating",),
    evaluated=(r"\[EVAL\] #Images",),
    started=("-Config Information-",),
    config={"batch_size": r"(?m:^)batch_size: ([0-9]{1,9})"},
)

PROGRAMS = Programs((_TRAINER,), _LOG)
