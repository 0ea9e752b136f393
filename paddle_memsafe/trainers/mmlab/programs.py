"""What `diagnose` knows of OpenMMLab's trainers."""

from __future__ import annotations

from ...terms import Cause
from ...words import NO_CONFIG
from ..cases import Case, Verdict, choices
from ..programs import BatchKey, LogSigns, Program, Programs, Stage

__all__ = ["PROGRAMS"]


def _smaller_input(case: Case) -> str:
    advice = "Lower the scale of Resize in the test pipeline, and set the loader's batch size to 1."
    return choices(advice, case.command.list_largest())


def _paste(case: Case) -> Verdict | None:
    if not case.trace.mentions("paste_mask"):
        return None
    reason = "Every mask was being enlarged to the original image size. No guard covers that in OpenMMLab."
    fix = "Lower max_per_img or raise score_thr in the model's test_cfg, or scale the image files down."
    return Verdict(Cause.MASK_PASTE, reason, fix)


_TRAINER = Program(
    "OpenMMLab",
    signs=r"\bmm(engine|cv|det|det3d|ocr|seg|pose|pretrain|rotate|yolo)(/| - )|task/s, elapsed",
    order=1,
    framework="torch",
    config_words=(NO_CONFIG,),
    option_flags=("--cfg-options",),
    names_config=False,
    batch=lambda case: BatchKey("train_dataloader.batch_size"),
    worker_key="train_dataloader.num_workers",
    amp=("--amp", ""),
    scan="paddle-memsafe scan --images DIR --labels FILE",
    smaller_input=_smaller_input,
    rules={Stage.POST_PROCESSING: _paste},
)
_LOG = LogSigns(
    steps=(
        r"Epoch(?:\(train\))? {1,8}\[(?P<epoch>[0-9]{1,6})\] ?\[ {0,12}(?P<within>[0-9]{1,9})/(?P<of>[0-9]{1,9})\]",
        r"Iter(?:\(train\))? {1,8}\[ {0,12}(?P<step>[0-9]{1,12})[/,]",
    ),
    memory=(r" memory: ([0-9]{1,9})",),
    evaluating=(r"Epoch\((?:val|test)\)", r"Iter\((?:val|test)\)", "task/s, elapsed"),
    started=("Checkpoints will be saved to", "Start running, host"),
)

PROGRAMS = Programs((_TRAINER,), _LOG, polygon_frames="_thr_map")
