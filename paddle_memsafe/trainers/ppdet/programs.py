"""What `diagnose` knows of PaddleDetection."""

from __future__ import annotations

import re
from types import FrameType

from ...pricing import MANY_BOXES
from ...terms import Cause, DeviceKind, Phase, Protection
from ..cases import Case, Verdict, choices, offer
from ..programs import BatchKey, LogSigns, Program, Programs, Stage
from .costs import ASSIGNERS, MASK_HEADS

__all__ = ["PROGRAMS"]

_POST_PROCESSING = r"modeling/post_process\.py|get_seg_single|in post_process|paste_mask"
_MASK_STEP_OF_DETR = r"_mask_postprocess|masks = |interpolate"
_SOME_BOXES = 100
_EXPORT_SMALL_MASKS = (
    "Export it again: paddle-memsafe run --set export=small-masks tools/export_model.py -c CONFIG\n"
    "Then start deploy/python/infer.py with paddle-memsafe run too."
)


def _truth_masks(case: Case) -> Verdict | None:
    if not case.trace.mentions("(?i:_poly2mask)|gt_segm"):
        return None
    command = case.command
    reason = "Poly2Mask was drawing every instance of an image at its original size."
    fix = command.with_guard(Protection.TRUTH_MASKS) or f"Find the crowded images: {command.scan()}"
    return Verdict(Cause.DENSE_GROUND_TRUTH, reason + command.no_help_from(Protection.TRUTH_MASKS), fix)


def _paste(case: Case) -> Verdict | None:
    trace = case.trace
    if not trace.mentions(_POST_PROCESSING):
        return None
    for head in MASK_HEADS.values():
        # Box-only DETR models pass through the same files, so the failing line itself must be about masks.
        if head.name == "DETRPostProcess" and not trace.since("post_process.py").mentions(_MASK_STEP_OF_DETR):
            continue
        if any(trace.mentions(re.escape(mark)) for mark in head.frames):
            cost = head.gpu if case.shortage.device == DeviceKind.GPU else head.cpu
            reason = (
                f"{head.name} was enlarging every mask to the original image size, at about {cost} bytes per instance "
                "and pixel. Batch size and the resize rule do not change that."
            )
            if case.is_deployed:
                return Verdict(Cause.MASK_PASTE, reason, _EXPORT_SMALL_MASKS)
            fewer = "Lower keep_top_k or raise score_threshold in the config's NMS, or scale the image files down."
            fix = case.command.with_guard(Protection.MASKS) or fewer
            return Verdict(Cause.MASK_PASTE, reason + case.command.no_help_from(Protection.MASKS), fix)
    return None


def _assignment(case: Case) -> Verdict | None:
    """With few boxes, an assigner is only where a card that was already full happened to run out."""
    if case.boxes is not None and case.boxes < _SOME_BOXES:
        return None
    trace, command = case.trace, case.command
    image = f"An image of this batch has {case.boxes:,} boxes" if case.boxes else "An image may have many boxes"
    assigner = next((one for one in ASSIGNERS.values() if trace.mentions(re.escape(one.frame))), None)
    guard_frames = trace.own_frames("integrations.ppdet.assigners")
    was_bounded = any(frame.function in ("_bounded", "_costs") for frame in guard_frames)
    if assigner and not was_bounded:
        reason = f"{image}, and {assigner.name} takes about {assigner.per_pair} bytes for each pair of box and anchor."
        if assigner.is_guarded and (bounded := command.with_guard(Protection.ASSIGNMENT)):
            return Verdict(Cause.DENSE_GROUND_TRUTH, reason, bounded)
        fix = f"No guard covers it. To measure the largest batch that fits: {command.dry_run()}"
        return Verdict(Cause.DENSE_GROUND_TRUTH, reason, fix)
    is_crowded_detr = trace.has(file=r"(rtdetr|dino)_transformer\w*\.py") and (case.boxes or 0) >= MANY_BOXES
    if is_crowded_detr or trace.mentions("get_contrastive_denoising"):
        reason = f"{image}. Each adds two denoising queries, and their attention grows with the square of that."
        recomputed = offer("Recompute holds one decoder layer at a time", command.with_guard(Protection.RECOMPUTE))
        fix = recomputed or f"Find the crowded images, and split or drop them: {command.scan()}"
        return Verdict(Cause.DENSE_GROUND_TRUTH, reason, fix)
    return None


def _smaller_deployed_input(case: Case) -> str:
    command, one_by_one = case.command, None
    if command.value_of("--batch_size") is not None:
        one_by_one = offer("Take one image at a time", command.with_flags({"--batch_size": "1"}))
    advice = "Lower target_size of the Resize step in the model's infer_cfg.yml."
    return choices(one_by_one, advice, command.list_largest())


def _most_boxes(frame: FrameType) -> int | None:
    """The training loop holds its batch as `data`."""
    batch = frame.f_locals.get("data") if frame.f_code.co_name == "train" else None
    if isinstance(batch, dict) and len(boxes := batch.get("gt_bbox", ())):
        return max(map(len, boxes)) if isinstance(boxes, list) else int(boxes.shape[1])
    return None


_TRAINER = Program(
    "PaddleDetection",
    signs=r"ppdet[/.]|infer_mot\.py|eval_mot\.py",
    order=2,
    is_guarded=True,
    batch=lambda case: BatchKey("TrainReader.batch_size"),
    eval_batch_keys={Phase.EVAL.value: "EvalReader.batch_size", Phase.PREDICT.value: "TestReader.batch_size"},
    worker_key="worker_num",
    amp=("--amp", ""),
)
_DEPLOY = Program(
    "PaddleDetection's deploy/",
    signs=r"deploy/(python|pipeline|pptracking)/",
    order=1,
    is_deployed=True,
    script=r"deploy/[\w/]+\.py",
    eval_batch_keys={Phase.PREDICT.value: "--batch_size"},
    smaller_input=_smaller_deployed_input,
)
_LOG = LogSigns(
    steps=(r"Epoch: {1,8}\[(?P<epoch>[0-9]{1,6})\] ?\[ {0,12}(?P<within>[0-9]{1,9})/(?P<of>[0-9]{1,9})\]",),
    first_epoch=0,
    evaluating=("Eval iter:",),
    evaluated=("Best test ",),
    started=("Finish (?:loading|resuming) model weights",),
)

PROGRAMS = Programs(
    (_TRAINER, _DEPLOY),
    _LOG,
    launcher_options={"TrainReader.batch_size": "Train.batch_size={}"},
    training_flags={"_eval_with_loader": "--eval"},
    rules={Stage.TARGETS: _truth_masks, Stage.POST_PROCESSING: _paste, Stage.LOSS: _assignment},
    most_boxes=_most_boxes,
)
