"""Why memory ran out. The live post-mortem and the log reader share these rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..findings import Finding, Suspect, leak_on
from ..shortages import Reporter
from ..sizes import GIB, MIB, format_bytes
from ..terms import Cause, Code, DeviceKind, Phase, Protection, Refusal, Severity
from ..trainers.cases import LARGE_IMAGE, Verdict
from ..trainers.programs import Stage
from .advice import (
    CHECK_THE_INSTALL,
    FIRST_STEPS,
    GUARD_A_PIPELINE,
    TAKE_TURNS,
    choices,
    find_outliers,
    offer,
    record_next_run,
    restart_by_itself,
    smaller_batch,
    smaller_eval_batch,
    smaller_input,
    with_amp,
)
from .cases import case_of, no_help_from
from .engines import engine_limit
from .evidence import Evidence
from .frames import is_loading, is_saving, phase_in
from .programs import KNOWN, UNKNOWN_PROGRAM
from .requests import giant_request, large_array, large_image
from .reruns import command_of, with_guard, with_setting
from .starts import failed_start
from .suspects import rank_suspects
from .system_tools import free_the_card, more_host_memory

__all__ = ["Evidence", "explain_shortage"]

_IMPOSSIBLE_SIZE = 1024 * GIB
_CUDA_CONTEXT = GIB  # about what CUDA's context and libraries hold on a card, outside any allocator's count
_CACHED_PER_TENSOR_BYTE = 2  # an allowance for what the allocator holds and cannot use
_SMALL_REQUEST = 32 * MIB
_SMALL_ON_A_HOST = 128 * MIB  # where nothing else is known
_SMALL_SHARE = 0.01  # of the card


def explain_shortage(evidence: Evidence) -> Finding:
    """An `oom` finding, whose `cause` comes from the first rule that the evidence satisfies."""
    is_deployed = evidence.program.is_deployed or evidence.shortage.is_onnx_runtime
    phase = evidence.phase or phase_in(evidence.trace) or (Phase.PREDICT if is_deployed else None)
    evidence = _within_limit(replace(evidence, phase=phase))
    shortage = evidence.shortage
    cause, reason, fix, suspects = next(verdict for rule in _RULES if (verdict := rule(evidence)))
    message = f"{'GPU' if shortage.device == DeviceKind.GPU else 'Host'} memory "
    if not shortage.is_device_known:
        message = "Memory, on the host or on a card, "
    if cause is Cause.OVERLOAD:
        message += "was in use by other calls"
    else:
        message += "ran out" if shortage.refusal is None else "would have gone over the budget"
    message += f" during {evidence.phase}" if evidence.phase else ""
    message += f", on input {'x'.join(map(str, evidence.shape))}" if evidence.shape else ""
    if shortage.requested and shortage.refusal is None:  # a guard's own message gives the sizes
        message += f": {format_bytes(shortage.requested)} requested"
        message += f" for an array of shape {shortage.array_shape}" if shortage.array_shape else ""
        message += f", {format_bytes(shortage.free)} free" if shortage.free is not None else ""
        message += f" under this process's limit of {format_bytes(shortage.limit)}" if shortage.limit else ""
    details: dict[str, Any] = {
        "cause": cause,
        "device": shortage.device if shortage.is_device_known else None,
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
    if refusal == Refusal.BUSY:
        reason = f"{text}. The service is overloaded; this says nothing against the input."
        fix = choices(
            "Have the client try again later, as after HTTP 503.",
            "Send fewer requests at once, or give the service more memory or another machine.",
            "Or let calls queue for longer: raise the setting wait, or leave it out for no limit.",
        )
        return Verdict(Cause.OVERLOAD, reason, fix)
    if refusal == Refusal.DENSE_MASKS:
        fix = with_guard(evidence, Protection.MASKS) or "Read the masks one at a time, or as RLEs from their `rles`."
        return Verdict(Cause.MASK_PASTE, "The dense masks that were asked for do not fit.", fix)
    if refusal == Refusal.NOT_ALLOWED:
        return Verdict(Cause.INPUT_TOO_LARGE, f"{text}.", with_setting(evidence, "oversize", "auto"))
    lifted = with_setting(evidence, "budget", "auto")
    if refusal == Refusal.UPLOAD:
        is_automatic = evidence.setup and evidence.setup.settings.get("budget") == "auto"
        more = "Give the process more host memory." if is_automatic else f"If you set the budget, lift it: {lifted}"
        return Verdict(Cause.INPUT_TOO_LARGE, f"{text}.", choices("Scale the file down before it is sent.", more))
    if evidence.setup and evidence.setup.settings.get("budget") == "auto":
        freed = "Free some memory" + (
            "" if evidence.program.is_deployed else ", or lift a budget that you gave to protect()"
        )
        fix = choices(f"{freed}.", smaller_input(evidence))
        return Verdict(Cause.INPUT_TOO_LARGE, f"{text}.", fix)
    if evidence.live:
        fix = f"If more memory is free, lift the budget: {lifted}"
    else:
        fix = f"Free some memory. If you set the budget, lift it: {lifted}"
    if not evidence.program.has_last_resort:
        is_given = evidence.live or "budget" in command_of(evidence).settings
        fix = choices(fix, smaller_input(evidence)) if is_given else choices(smaller_input(evidence), fix)
    return Verdict(Cause.INPUT_TOO_LARGE, f"{text}.", fix)


def _known_in(stage: Stage, evidence: Evidence) -> Verdict | None:
    """The first verdict of the trainers' own rules for that stage."""
    own, case = evidence.program.rules.get(stage), case_of(evidence)
    rules = [own] if own else [known.rules[stage] for known in KNOWN if stage in known.rules]
    return next((verdict for rule in rules if (verdict := rule(case))), None)


def _targets(evidence: Evidence) -> Verdict | None:
    if evidence.shortage.device == DeviceKind.GPU:  # targets are made by the loader, on the host
        return None
    if any(evidence.trace.mentions(known.polygon_frames) for known in KNOWN if known.polygon_frames):
        reason = (
            "A training target was being computed over a polygon's whole extent, so a label lies far off its image."
        )
        bounded = offer("Or bound the target", with_guard(evidence, Protection.BORDER_MAP))
        fix = choices(f"Find the label: {find_outliers(evidence)}", bounded)
        return Verdict(Cause.POLYGON, reason + no_help_from(Protection.BORDER_MAP, evidence), fix)
    return _known_in(Stage.TARGETS, evidence)


def _impossible_size(evidence: Evidence) -> Verdict | None:
    if (evidence.shortage.requested or 0) < _IMPOSSIBLE_SIZE or evidence.shortage.is_array:  # NumPy uses no CUDA
        return None
    reason = (
        "No real tensor is that large. Such a size comes from a garbled shape, usually when Paddle was built for "
        "another CUDA or cuDNN version than the one installed, so freeing memory will not help."
    )
    if not evidence.on_gpu:
        reason = (
            "No real tensor is that large. Such a size comes from a garbled shape, as when a model was exported for "
            "another version of its engine, so freeing memory will not help."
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
    is_estimate = others is None and shortage.tensors is not None
    if is_estimate and used:
        others = used - _CACHED_PER_TENSOR_BYTE * (shortage.tensors or 0) - _CUDA_CONTEXT
    if not others or not used or others < max(0.25 * (used + shortage.free), (shortage.requested or 0) - shortage.free):
        return None
    reason = f"Other processes hold about {format_bytes(others)} of this card; without them the request would fit."
    if is_estimate:
        reason = (
            f"This process's tensors hold only {format_bytes(shortage.tensors or 0)} of the {format_bytes(used)} in "
            "use. Another process, or another engine in this one, most likely holds the rest."
        )
    return Verdict(Cause.OTHER_PROCESS, reason, free_the_card(evidence))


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
    if is_loading(evidence.trace):
        reason = "The model was being loaded, so neither the batch nor an image is the cause: memory was short already. The likely reasons:"
        fix = free_the_card(evidence) if evidence.on_gpu else more_host_memory(evidence)
        if not evidence.shortage.is_device_known:
            fix = choices(f"On a card: {free_the_card(evidence)}", f"On a CPU: {fix}")
    elif is_saving(evidence.trace):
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
    if evidence.program.batch:
        reason += evidence.program.batch(case_of(evidence)).reason
    return Verdict(Cause.BATCH_TOO_LARGE, reason, smaller_batch(evidence))


def _full_device(evidence: Evidence) -> Verdict | None:
    """A small request says nothing of itself. If the input is known, the rules about inputs say more."""
    shortage = evidence.shortage
    small = max(_SMALL_REQUEST, _SMALL_SHARE * (shortage.capacity or 0))
    if not (evidence.on_gpu or evidence.live) and evidence.phase in (None, Phase.PREDICT):
        small = _SMALL_ON_A_HOST
    if evidence.shape:
        return None
    if shortage.reporter is Reporter.DRIVER:
        reason = "It was the driver or a library that found no room, and not a tensor. So a card was full already."
        reason += " A call that names no card uses card 0, unless CUDA_VISIBLE_DEVICES hides it."
    elif shortage.reporter is Reporter.SYSTEM and not evidence.live:
        reason = (
            "The system refused a call, such as one that starts a process or loads a library. So it had already "
            "promised all the memory that it could."
        )
    elif shortage.reporter is Reporter.PINNED:
        reason = "CUDA could not lock host memory for a copy. It fails so when either the host or the card is full."
    elif shortage.requested and shortage.requested <= small:
        reason = "So small a request fails only when memory is full already."
    else:
        return None
    reason += " What filled it is likely one of these:"
    suspects = rank_suspects(evidence, is_full=True)
    is_host = shortage.is_device_known and not (evidence.on_gpu or evidence.live)
    fix = choices(_next_step(evidence), more_host_memory(evidence) if is_host else _first_try(evidence, suspects))
    return Verdict(Cause.DEVICE_FULL, reason, fix, suspects)


def _eval_input(evidence: Evidence) -> Verdict | None:
    if evidence.phase not in (Phase.EVAL, Phase.PREDICT):
        return None
    shape = evidence.shape
    if shape and shape[0] > 1:
        reason = f"The likely cause is the batch of {shape[0]}, or the size of its largest image."
        return Verdict(Cause.BATCH_TOO_LARGE, reason, smaller_eval_batch(evidence, shape[0]))
    case = case_of(evidence)
    causes = (known.input_cause(case) for known in KNOWN if known.input_cause)
    reason = next(filter(None, causes), LARGE_IMAGE) + _beyond_the_card(evidence)
    reason += "".join(known.input_size(case) for known in KNOWN if known.input_size)
    if evidence.in_guarded_trainer or evidence.program.is_deployed:
        reason += no_help_from(Protection.LARGE_INPUTS, evidence)
    fix = choices(smaller_input(evidence), TAKE_TURNS if evidence.is_in_a_server and not evidence.setup else None)
    return Verdict(Cause.INPUT_TOO_LARGE, reason, fix)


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
    if evidence.phase != Phase.TRAIN and evidence.program is not UNKNOWN_PROGRAM:
        reason += " Evaluation and inference often leave images at their full size."
        fix = smaller_input(evidence)
    return Verdict(Cause.INPUT_TOO_LARGE, reason, fix)


def _undecided(evidence: Evidence) -> Verdict:
    reason = "Earlier steps fitted. " if evidence.phase == Phase.TRAIN and evidence.steps_done else ""
    if evidence.live and evidence.steps_done is None:
        reason = "It happened outside any watched step, so no sample is known. "
    reason += "The evidence does not decide between these causes, the likeliest first:"
    suspects = rank_suspects(evidence)
    return Verdict(Cause.UNDECIDED, reason, choices(_next_step(evidence), _first_try(evidence, suspects)), suspects)


def _first_try(evidence: Evidence, suspects: Sequence[Suspect]) -> str | None:
    """The fix for the likeliest cause, where a log shows too little to prove it."""
    if evidence.live:
        return None
    if suspects[0].cause == Cause.BATCH_TOO_LARGE and evidence.is_training_run and evidence.on_gpu:
        return choices("If it fails in the first steps, the batch is the cause:", smaller_batch(evidence))
    if suspects[0].cause == Cause.INPUT_TOO_LARGE and not (evidence.phase or evidence.in_guarded_trainer):
        return choices("If it fails only on some inputs, scale those down.", GUARD_A_PIPELINE)
    return None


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
    failed_start,
    engine_limit,
    _impossible_size,
    partial(_known_in, Stage.POST_PROCESSING),
    _other_process,
    _leak,
    _outside_a_step,
    partial(_known_in, Stage.LOSS),
    large_array,
    large_image,
    _batch,
    _full_device,
    _eval_input,
    _one_tensor,
    giant_request,
    _undecided,
)
