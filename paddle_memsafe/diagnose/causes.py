"""Why memory ran out. The live post-mortem and the log reader share these rules."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..findings import Finding, Suspect, leak_on
from ..pricing import MANY_BOXES
from ..sizes import GIB, MIB, format_bytes
from ..terms import Cause, Code, DeviceKind, Phase, Protection, Refusal, Severity
from ..trainers.ppdet.costs import ASSIGNERS, MASK_HEADS
from ..trainers.ppocr.costs import SERVER_DETECTOR
from .advice import (
    CHECK_THE_INSTALL,
    FIRST_STEPS,
    FREE_THE_CARD,
    choices,
    dry_run,
    find_outliers,
    offer,
    record_next_run,
    restart_by_itself,
    smaller_batch,
    smaller_eval_batch,
    smaller_input,
    with_amp,
)
from .evidence import Evidence
from .frames import Program, is_loading, is_recognising, is_saving, phase_in
from .reruns import with_guard, with_setting
from .suspects import rank_suspects
from .system_tools import more_host_memory

__all__ = ["Evidence", "explain_shortage"]

_IMPOSSIBLE_SIZE = 1024 * GIB
_CUDA_CONTEXT = GIB  # about what CUDA's context and libraries hold on a card, outside any allocator's count
_SMALL_REQUEST = 32 * MIB
_SMALL_SHARE = 0.01  # of the card
_POST_PROCESS_FRAME = re.compile(r"modeling[/\\]post_process\.py|get_seg_single|in post_process|paste_mask")
_BOUNDED_ASSIGNER_FRAME = re.compile(r"paddle_memsafe.integrations.ppdet.assigners.*in _(bounded|costs)")
_DENOISING_FRAME = re.compile(r"(rtdetr|dino)_transformer\w*\.py")
_SOME_BOXES = 100
_EXPORT_SMALL_MASKS = (
    "Export it again: paddle-memsafe run --set export=small-masks tools/export_model.py -c CONFIG\n"
    "Then start deploy/python/infer.py with paddle-memsafe run too."
)
_MASK_STEP_OF_DETR = re.compile(r"_mask_postprocess|masks = |interpolate")
_SERVER_DETECTOR_SIGN = re.compile(r"PFHeadLocal|cbn_layer|PP-OCRv[0-9]_(server_det|det_server|det_teacher)")


class Verdict(NamedTuple):
    cause: Cause
    reason: str
    fix: str
    suspects: Sequence[Suspect] = ()


def explain_shortage(evidence: Evidence) -> Finding:
    """An `oom` finding, whose `cause` comes from the first rule that the evidence satisfies."""
    evidence = _within_limit(replace(evidence, phase=evidence.phase or phase_in(evidence.frames)))
    shortage = evidence.shortage
    cause, reason, fix, suspects = next(verdict for rule in _RULES if (verdict := rule(evidence)))
    message = f"{'GPU' if shortage.device == DeviceKind.GPU else 'Host'} memory "
    message += "ran out" if shortage.refusal is None else "would have gone over the budget"
    message += f" during {evidence.phase}" if evidence.phase else ""
    message += f", on input {'x'.join(map(str, evidence.shape))}" if evidence.shape else ""
    if shortage.requested and shortage.refusal is None:  # a guard's own message gives the sizes
        message += f": {format_bytes(shortage.requested)} requested"
        message += f", {format_bytes(shortage.free)} free" if shortage.free is not None else ""
        message += f" under this process's limit of {format_bytes(shortage.limit)}" if shortage.limit else ""
    details: dict[str, Any] = {
        "cause": cause,
        "device": shortage.device,
        "free": shortage.free,
        "phase": evidence.phase,
    }
    details["shape"] = list(evidence.shape) if evidence.shape else None
    is_whole_batch = cause is Cause.BATCH_TOO_LARGE and evidence.phase == Phase.TRAIN  # no one sample is to blame
    sample = None if is_whole_batch else evidence.sample
    finding = Finding(Code.OOM, Severity.ERROR, f"{message}. {reason}", fix, sample, shortage.requested, details)
    return finding.with_suspects(suspects).for_command(evidence.words, evidence.shell)


def _within_limit(evidence: Evidence) -> Evidence:
    """Keep a limit on the process only if it, and not the card, refused the request. What is free is then less."""
    shortage = evidence.shortage
    if not shortage.limit:
        return evidence
    own = evidence.own or shortage.own or shortage.limit
    free = max(0, shortage.limit - own)
    is_limit_tighter = shortage.free is None or free < shortage.free
    return replace(
        evidence, shortage=replace(shortage, free=free) if is_limit_tighter else replace(shortage, limit=None)
    )


def _refusal(evidence: Evidence) -> Verdict | None:
    """A guard raised `BudgetError`, whose message says why."""
    refusal, text = evidence.shortage.refusal, evidence.shortage.refusal_text.strip().rstrip(".")
    if refusal is None:
        return None
    if refusal == Refusal.DENSE_MASKS:
        fix = with_guard(evidence, Protection.MASKS) or "Read the masks one at a time, or as RLEs from their `rles`."
        return Verdict(Cause.MASK_PASTE, "The dense masks that were asked for do not fit.", fix)
    if refusal == Refusal.NOT_ALLOWED:
        return Verdict(Cause.INPUT_TOO_LARGE, f"{text}.", with_setting(evidence, "oversize", "auto"))
    lifted = with_setting(evidence, "budget", "auto")
    if evidence.setup and evidence.setup.settings.get("budget") == "auto":
        fix = choices("Free some memory, or lift a budget that you gave to protect().", smaller_input(evidence))
    elif evidence.live:
        fix = f"Free some memory, and lift the budget: {lifted}"
    else:
        fix = f"Free some memory. If you set the budget, lift it: {lifted}"
    return Verdict(Cause.INPUT_TOO_LARGE, f"{text}.", fix)


def _no_help_from(guard: Protection, evidence: Evidence) -> str:
    """A sentence for the reason, where switching the guard on is no fix. Otherwise an empty string."""
    if with_guard(evidence, guard) or evidence.failed_inside_a_guard:
        return ""
    return f" No guard covers the code that failed, so the {guard.setting} setting cannot help."


def _paste(evidence: Evidence) -> Verdict | None:
    frames = evidence.frames
    if not _POST_PROCESS_FRAME.search(frames):
        return None
    if evidence.program is Program.OPENMMLAB:
        reason = "Every mask was being enlarged to the original image size. No guard covers that in OpenMMLab."
        fix = "Lower max_per_img or raise score_thr in the model's test_cfg, or scale the image files down."
        return Verdict(Cause.MASK_PASTE, reason, fix) if "paste_mask" in frames else None
    for head in MASK_HEADS.values():
        # Box-only DETR models pass through the same files, so the failing line itself must be about masks.
        if head.name == "DETRPostProcess" and not _MASK_STEP_OF_DETR.search(frames.split("post_process.py", 1)[-1]):
            continue
        if any(mark in frames for mark in head.frames):
            cost = head.gpu if evidence.shortage.device == DeviceKind.GPU else head.cpu
            reason = (
                f"{head.name} was enlarging every mask to the original image size, at about {cost} bytes per instance "
                "and pixel. Batch size and the resize rule do not change that."
            )
            if evidence.program.is_deployed:
                return Verdict(Cause.MASK_PASTE, reason, _EXPORT_SMALL_MASKS)
            fewer = "Lower keep_top_k or raise score_threshold in the config's NMS, or scale the image files down."
            fix = with_guard(evidence, Protection.MASKS) or fewer
            return Verdict(Cause.MASK_PASTE, reason + _no_help_from(Protection.MASKS, evidence), fix)
    return None


def _targets(evidence: Evidence) -> Verdict | None:
    if evidence.shortage.device == DeviceKind.GPU:  # targets are made by the loader, on the host
        return None
    if any(mark in evidence.frames for mark in ("make_border_map.py", "copy_paste.py", "draw_border_map", "_thr_map")):
        reason = (
            "A training target was being computed over a polygon's whole extent, so a label lies far off its image."
        )
        bounded = offer("Or bound the target", with_guard(evidence, Protection.BORDER_MAP))
        fix = choices(f"Find the label: {find_outliers(evidence)}", bounded)
        return Verdict(Cause.POLYGON, reason + _no_help_from(Protection.BORDER_MAP, evidence), fix)
    if "_poly2mask" in evidence.frames.lower() or "gt_segm" in evidence.frames:
        reason = "Poly2Mask was drawing every instance of an image at its original size."
        fix = with_guard(evidence, Protection.TRUTH_MASKS) or f"Find the crowded images: {find_outliers(evidence)}"
        return Verdict(Cause.DENSE_GROUND_TRUTH, reason + _no_help_from(Protection.TRUTH_MASKS, evidence), fix)
    return None


def _assignment(evidence: Evidence) -> Verdict | None:
    """With few boxes, an assigner is only where a card that was already full happened to run out."""
    if evidence.boxes is not None and evidence.boxes < _SOME_BOXES:
        return None
    image = f"An image of this batch has {evidence.boxes:,} boxes" if evidence.boxes else "An image may have many boxes"
    assigner = next((one for one in ASSIGNERS.values() if one.frame in evidence.frames), None)
    if assigner and not _BOUNDED_ASSIGNER_FRAME.search(evidence.frames):
        reason = f"{image}, and {assigner.name} takes about {assigner.per_pair} bytes for each pair of box and anchor."
        if assigner.is_guarded and (bounded := with_guard(evidence, Protection.ASSIGNMENT)):
            return Verdict(Cause.DENSE_GROUND_TRUTH, reason, bounded)
        fix = f"No guard covers it. To measure the largest batch that fits: {dry_run(evidence)}"
        return Verdict(Cause.DENSE_GROUND_TRUTH, reason, fix)
    is_denoising = "get_contrastive_denoising" in evidence.frames
    if is_denoising or (_DENOISING_FRAME.search(evidence.frames) and (evidence.boxes or 0) >= MANY_BOXES):
        reason = f"{image}. Each adds two denoising queries, and their attention grows with the square of that."
        recomputed = offer("Recompute holds one decoder layer at a time", with_guard(evidence, Protection.RECOMPUTE))
        fix = recomputed or f"Find the crowded images, and split or drop them: {find_outliers(evidence)}"
        return Verdict(Cause.DENSE_GROUND_TRUTH, reason, fix)
    return None


def _impossible_size(evidence: Evidence) -> Verdict | None:
    if (evidence.shortage.requested or 0) < _IMPOSSIBLE_SIZE or "for an array" in evidence.frames:  # NumPy uses no CUDA
        return None
    reason = (
        "No real tensor is that large. Such a size comes from a garbled shape, usually when Paddle was built for "
        "another CUDA or cuDNN version than the one installed, so freeing memory will not help."
    )
    return Verdict(Cause.BROKEN_INSTALL, reason, CHECK_THE_INSTALL)


def _other_process(evidence: Evidence) -> Verdict | None:
    shortage, others = evidence.shortage, evidence.others
    if shortage.device != DeviceKind.GPU or shortage.free is None or shortage.limit:
        return None
    used = shortage.used or (shortage.total and shortage.total - shortage.free)
    own = shortage.own or evidence.own
    if others is None and used and own is not None:
        others = used - own - _CUDA_CONTEXT
    if not others or not used or others < max(0.25 * (used + shortage.free), (shortage.requested or 0) - shortage.free):
        return None
    reason = f"Other processes hold about {format_bytes(others)} of this card; without them the request would fit."
    return Verdict(Cause.OTHER_PROCESS, reason, FREE_THE_CARD)


def _leak(evidence: Evidence) -> Verdict | None:
    leak = evidence.leak and leak_on(evidence.shortage.device, [evidence.leak])
    if not leak:
        return None
    rate = format_bytes(leak.details.get("bytes_per_step", 0))
    holder = f", held by {leak.details['holder']}," if "holder" in leak.details else ""
    return Verdict(
        Cause.LEAK,
        f"A leak of {rate} a step{holder} had used it up, so a smaller batch would only delay this.",
        choices(leak.fix, restart_by_itself(evidence)),
    )


def _outside_a_step(evidence: Evidence) -> Verdict | None:
    if is_loading(evidence.frames):
        reason = "The model was being loaded, so neither the batch nor an image is the cause: memory was short already. The likely reasons:"
        fix = FREE_THE_CARD if evidence.on_gpu else more_host_memory(evidence)
    elif is_saving(evidence.frames):
        reason = (
            "A checkpoint was being saved, which needs a copy of the weights, and memory was nearly full already. "
            "That checkpoint may be incomplete: resume from the one before. What filled memory is likely one of these:"
        )
        fix = _next_step(evidence)
    else:
        return None
    return Verdict(Cause.DEVICE_FULL, reason, fix, rank_suspects(evidence, is_full=True))


def _batch(evidence: Evidence) -> Verdict | None:
    if evidence.phase != Phase.TRAIN or evidence.steps_done is None or evidence.steps_done > FIRST_STEPS:
        return None
    if evidence.batch_size == 1:
        recomputed = with_guard(evidence, Protection.RECOMPUTE) if evidence.in_guarded_trainer else None
        fewer = offer("Hold fewer activations, with the same weights", recomputed)
        fix = choices(fewer, "Lower the training input size.", with_amp(evidence))
        return Verdict(Cause.INPUT_TOO_LARGE, "A single sample does not fit.", fix)
    reason = "It failed in the first steps of training, so the batch is most likely too large for this device."
    if first_bs := evidence.config.get("first_bs"):
        reason += f" The sampler's first_bs sets it, at {first_bs}; batch_size_per_card has no effect."
    return Verdict(Cause.BATCH_TOO_LARGE, reason, smaller_batch(evidence))


def _full_device(evidence: Evidence) -> Verdict | None:
    """A small request says nothing of itself. If the input is known, the rules about inputs say more."""
    shortage = evidence.shortage
    small = max(_SMALL_REQUEST, _SMALL_SHARE * (shortage.capacity or 0))
    if evidence.shape or not shortage.requested or shortage.requested > small:
        return None
    reason = "So small a request fails only when memory is full already. What filled it is likely one of these:"
    return Verdict(Cause.DEVICE_FULL, reason, _next_step(evidence), rank_suspects(evidence, is_full=True))


def _eval_input(evidence: Evidence) -> Verdict | None:
    if evidence.phase not in (Phase.EVAL, Phase.PREDICT):
        return None
    shape = evidence.shape
    if shape and shape[0] > 1:
        reason = f"The likely cause is the batch of {shape[0]}, or the size of its largest image."
        return Verdict(Cause.BATCH_TOO_LARGE, reason, smaller_eval_batch(evidence, shape[0]))
    if is_recognising(evidence.frames):
        reason = "The likely cause is a very long text line: each line of a batch is padded to the longest."
    else:
        reason = "The likely cause is an image that reaches the network at too large a size."
    if evidence.config.get("DetResizeForTest") == "None":
        reason += " The config gives DetResizeForTest no limit, so it never scales an image down."
    reason += _beyond_the_card(evidence) + _size_of_ocr_input(evidence)
    if evidence.in_guarded_trainer or evidence.program.is_deployed:
        reason += _no_help_from(Protection.LARGE_INPUTS, evidence)
    return Verdict(Cause.INPUT_TOO_LARGE, reason, smaller_input(evidence))


def _size_of_ocr_input(evidence: Evidence) -> str:
    """What the input's size means to PP-OCR's server detector, or else what the request says of that size."""
    shape, requested = evidence.shape, evidence.shortage.requested or 0
    text, pixels = "", math.prod(shape[-2:]) if shape and len(shape) == 4 else 0
    if not shape and requested >= 64 * MIB and _is_server_detector(evidence):
        pixels = int(requested / SERVER_DETECTOR.largest)
        height = math.sqrt(pixels * 3 / 4)
        text = (
            f" If the request is a 64-channel float32 map at input size, as in PP-OCR's server detectors, the input "
            f"had about {pixels / 1e6:.1f} megapixels, such as {height * 4 / 3:.0f}x{height:.0f}."
        )
    if pixels and evidence.program is Program.OCR_TRAINER and with_guard(evidence, Protection.LARGE_INPUTS):
        floor = SERVER_DETECTOR.peak_in_bands(evidence.shortage.device, pixels)
        text += f" In bands, PP-OCR's largest detector gives the exact result in {format_bytes(floor)}."
    return text


def _is_server_detector(evidence: Evidence) -> bool:
    """Only that one runs out in DB's head, unless the printed config names the plain head."""
    if head := evidence.config.get("head"):
        return head == "PFHeadLocal"
    named = evidence.frames + " ".join(evidence.words)
    return not is_recognising(evidence.frames) and bool(
        _SERVER_DETECTOR_SIGN.search(named) or "det_db_head.py" in named
    )


def _beyond_the_card(evidence: Evidence) -> str:
    capacity = evidence.shortage.capacity
    if not capacity or (evidence.shortage.requested or 0) <= capacity:
        return ""
    return (
        f" That one tensor is larger than the whole card, of {format_bytes(capacity)}, so freeing memory cannot help."
    )


def _one_tensor(evidence: Evidence) -> Verdict | None:
    if not (fact := _beyond_the_card(evidence)):
        return None
    reason = f"The likely cause is one very large input.{fact}"
    if evidence.phase == Phase.TRAIN and evidence.steps_done is None:
        reason += " If it fails in the first step of each run, the whole batch is too large."
    fix = f"Scale the input down, or crop it. To list the largest images: {find_outliers(evidence)}"
    if evidence.phase != Phase.TRAIN and evidence.program is not Program.OTHER:
        reason += " Evaluation and inference often leave images at their full size."
        fix = smaller_input(evidence)
    return Verdict(Cause.INPUT_TOO_LARGE, reason, fix)


def _undecided(evidence: Evidence) -> Verdict:
    reason = "Earlier steps fitted. " if evidence.phase == Phase.TRAIN and evidence.steps_done else ""
    if evidence.live and evidence.steps_done is None:
        reason = "It happened outside any watched step, so no sample is known. "
    reason += "The evidence does not decide between these causes, the likeliest first:"
    return Verdict(Cause.UNDECIDED, reason, _next_step(evidence), rank_suspects(evidence))


def _next_step(evidence: Evidence) -> str:
    if not evidence.live:
        return f"Make the checks in turn. {record_next_run(evidence)}"
    if evidence.steps_done is None and not evidence.in_guarded_trainer:
        return (
            "The traceback shows the line that asked. To name the sample too, put the loop in paddle_memsafe.watch()."
        )
    return "Make the checks in turn."


_RULES: tuple[Callable[[Evidence], Verdict | None], ...] = (
    _refusal,
    _targets,
    _impossible_size,
    _paste,
    _other_process,
    _leak,
    _outside_a_step,
    _assignment,
    _batch,
    _full_device,
    _eval_input,
    _one_tensor,
    _undecided,
)
