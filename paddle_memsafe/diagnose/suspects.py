"""When the evidence does not decide: the likely causes, the likeliest first, each with the check that settles it."""

from __future__ import annotations

from ..findings import Suspect
from ..sizes import GIB
from ..terms import Cause, Phase
from .advice import FIRST_STEPS, TAKE_TURNS, dry_run, fewer_workers, find_outliers, lower_batch, smaller_input
from .evidence import Evidence
from .frames import is_in_loader, is_loading, is_saving
from .system_tools import card_tool, free_memory_tool, process_list_tool

__all__ = ["rank_suspects"]

_SMALL_CARD = 6 * GIB


def rank_suspects(evidence: Evidence, is_full: bool = False) -> list[Suspect]:
    """`is_full` says that the request was small, so what matters is what had filled the device before it."""
    neighbours = [] if evidence.others == 0 else [_neighbours(evidence)]
    if is_loading(evidence.trace):
        return [*_large_models(evidence), *neighbours, _copies(evidence)]
    if is_saving(evidence.trace):
        return [_leak(evidence), *_workers(evidence), *neighbours]
    if evidence.program.is_deployed or evidence.phase in (Phase.EVAL, Phase.PREDICT):
        own = _inference_suspects(evidence)
        if is_full and (models := _large_models(evidence)):
            return [*models, *neighbours, *own]
        return [*_arena(evidence), *neighbours, *own, _copies(evidence)] if is_full else [*own, *neighbours]
    if (evidence.steps_done or 0) > FIRST_STEPS:
        outlier, leak = _outlier(evidence), _leak(evidence)
        return [leak, *neighbours, outlier] if is_full else [outlier, leak, *_workers(evidence), *neighbours]
    if is_in_loader(evidence.trace):
        return [*_workers(evidence), _leak(evidence), *neighbours] + ([] if is_full else [_outlier(evidence)])
    if evidence.is_training_run:
        return [_batch(evidence), *_workers(evidence), *neighbours, _outlier(evidence), _leak(evidence)]
    if evidence.in_guarded_trainer:
        own = [_batch(evidence), _outlier(evidence), _leak(evidence)]
        return [*neighbours, *own] if is_full else [*own, *neighbours]
    # Nothing shows that this is a training.
    image = Suspect(Cause.INPUT_TOO_LARGE, "One input is very large.", find_outliers(evidence))
    batch = Suspect(Cause.BATCH_TOO_LARGE, "Too many inputs run at once.", "Run again with a batch of 1.")
    if "dataloader" in evidence.other_text.lower() and (workers := _workers(evidence)):
        return [*workers, image, _leak(evidence), *neighbours]
    if is_full and not evidence.on_gpu:
        return [_leak(evidence), *neighbours, _copies(evidence), batch]
    if is_full:
        return [*_arena(evidence), *neighbours, _copies(evidence), _leak(evidence), batch]
    return [image, *neighbours, _leak(evidence), batch]


def _inference_suspects(evidence: Evidence) -> list[Suspect]:
    image = Suspect(Cause.INPUT_TOO_LARGE, "One input is very large.", smaller_input(evidence).partition("\n")[0])
    check = "Run on a tenth of the input. If memory rises with each image or frame, split the input into parts."
    if evidence.program.is_deployed and evidence.program.script is None:
        check += " In PaddleOCR 3, predict keeps every page of a PDF, and predict_iter does not."
    piling = Suspect(Cause.LEAK, "Frames, results or caches pile up over the input.", check)
    if evidence.is_in_a_server and not evidence.setup:
        return [image, Suspect(Cause.OVERLOAD, "Several requests or workers run at once.", TAKE_TURNS), piling]
    is_video = any("video" in word for word in evidence.words)
    return [piling] if is_video else [image, piling]  # all frames of a video have one size


def _large_models(evidence: Evidence) -> list[Suspect]:
    if not evidence.program.is_deployed or (evidence.shortage.capacity or _SMALL_CARD) >= _SMALL_CARD:
        return []
    reason = "The models together are too large for so small a card."
    return [Suspect(Cause.DEVICE_FULL, reason, evidence.program.lighter_models)]


def _arena(evidence: Evidence) -> list[Suspect]:
    if not evidence.on_gpu or "onnxruntime::" not in f"{evidence.trace}{evidence.other_text}":
        return []
    check = "Give its CUDA provider arena_extend_strategy=kSameAsRequested and cudnn_conv_algo_search=HEURISTIC."
    return [Suspect(Cause.DEVICE_FULL, "ONNX Runtime keeps what each model has taken. No guard covers it.", check)]


def _neighbours(evidence: Evidence) -> Suspect:
    if evidence.on_gpu:
        check = f"With your program stopped, {card_tool(evidence)} should show an empty card."
        return Suspect(
            Cause.OTHER_PROCESS, "Another process, or what is left of an earlier run, holds the card.", check
        )
    check = f"With your program stopped, look at {free_memory_tool(evidence)}"
    check += "." if evidence.shell.is_on_windows else ", and at the container's or the job's memory limit."
    if not evidence.shortage.is_device_known:
        check += " If it runs on a card, look at nvidia-smi."
    memory = "host memory" if evidence.shortage.is_device_known else "memory"
    return Suspect(Cause.OTHER_PROCESS, f"Other programs, or a limit, leave this one little {memory}.", check)


def _copies(evidence: Evidence) -> Suspect:
    monitor = card_tool(evidence) if evidence.on_gpu else process_list_tool(evidence)
    check = f"Load each model once, in one process, and see what {monitor} then shows."
    return Suspect(
        Cause.DEVICE_FULL, "The models are loaded again for each request or process, or are too large.", check
    )


def _batch(evidence: Evidence) -> Suspect:
    check = dry_run(evidence) if evidence.in_guarded_trainer else lower_batch(evidence).partition("\n")[0]
    return Suspect(
        Cause.BATCH_TOO_LARGE, "The batch is too large. It then fails in the first steps of each run.", check
    )


def _outlier(evidence: Evidence) -> Suspect:
    return Suspect(Cause.INPUT_TOO_LARGE, "One sample is very large, or has very many labels.", find_outliers(evidence))


def _leak(evidence: Evidence) -> Suspect:
    if evidence.live:
        check = "paddle-memsafe report FOLDER --html report.html draws memory over time."
    else:
        monitor = card_tool(evidence) if evidence.on_gpu else free_memory_tool(evidence, repeating=True)
        check = f"A recorded run warns of it within minutes. So does a steady rise in {monitor}"
    return Suspect(Cause.LEAK, "Memory leaks. It then fails after about the same time in each run.", check)


def _workers(evidence: Evidence) -> list[Suspect]:
    # On Windows, Paddle's loader starts no workers.
    program = evidence.program
    has_none = evidence.shell.is_on_windows and program.framework == "paddle" and not program.is_deployed
    check = None if evidence.on_gpu or has_none else fewer_workers(evidence)
    if check is None:
        return []
    reason = "Each loader worker holds batches, and a copy of the labels."
    command, _, note = check.partition("\n")
    return [Suspect(Cause.BATCH_TOO_LARGE, f"{reason} {note}".strip(), command)]
