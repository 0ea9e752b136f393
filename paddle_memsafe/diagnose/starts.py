"""Failures that no input causes: an engine or a worker process could not start."""

from __future__ import annotations

from ..findings import Suspect
from ..shortages import Reporter
from ..terms import Cause
from ..trainers.cases import Verdict
from .advice import FREE_THE_CARD, choices, fewer_workers, offer, record_next_run
from .evidence import Evidence
from .frames import is_starting_a_process
from .system_tools import more_host_memory

__all__ = ["failed_start"]

_VLLM_CONFIG = "paddleocr genai_server takes these keys in a YAML file: --backend_config FILE"
_SMALLER_VLLM = "Lower max-num-batched-tokens, max-num-seqs or max-model-len."


def failed_start(evidence: Evidence) -> Verdict | None:
    return _vllm(evidence) or _tensorrt(evidence) or _worker(evidence)


def _vllm(evidence: Evidence) -> Verdict | None:
    reporter = evidence.shortage.reporter
    if reporter is Reporter.VLLM_SHARE:
        reason = "vLLM takes a fixed share of the whole card when it starts, and other processes hold part of that."
        lower = "Or lower gpu-memory-utilization, to less than the share of the card that is free."
        return Verdict(Cause.OTHER_PROCESS, reason, choices(FREE_THE_CARD, lower, _VLLM_CONFIG))
    if reporter is Reporter.VLLM_CACHE:
        reason = (
            "vLLM could not start. The model and its trial batch left too little of vLLM's share of the card for the "
            "KV cache. No page had been read."
        )
        higher = "Raise gpu-memory-utilization, as far as nvidia-smi shows that the card is free."
        return Verdict(Cause.DEVICE_FULL, reason, choices(higher, _SMALLER_VLLM, _VLLM_CONFIG))
    if evidence.on_gpu and evidence.trace.has(file=r"(?:^|/)vllm/"):
        reason = "vLLM's batch did not fit beside its model and its KV cache. No guard covers vLLM."
        lower = "Lower gpu-memory-utilization, which makes the cache smaller, and check the card with nvidia-smi."
        return Verdict(Cause.DEVICE_FULL, reason, choices(_SMALLER_VLLM, lower, _VLLM_CONFIG))
    return None


def _tensorrt(evidence: Evidence) -> Verdict | None:
    if evidence.shortage.reporter is not Reporter.TENSORRT:
        return None
    reason = (
        "TensorRT takes memory for the largest shape that it is set up for, when it builds or loads an engine. "
        "If the program went on, TensorRT only skipped a kernel that did not fit."
    )
    fix = choices(
        "Lower the largest of TensorRT's dynamic shapes, its batch size or its workspace. Then delete the cached engine.",
        f"Build the engine on an empty card: {FREE_THE_CARD}",
        "Or turn TensorRT and high-performance inference off. paddle_memsafe.enable() guards plain Paddle Inference.",
    )
    return Verdict(Cause.DEVICE_FULL, reason, fix)


def _worker(evidence: Evidence) -> Verdict | None:
    if evidence.on_gpu or evidence.shortage.requested or not is_starting_a_process(evidence.trace):
        return None
    reason = (
        "A worker process could not start. The system must promise it memory of its own, for a fork as much as the "
        "parent holds. No sample is the cause."
    )
    fewer = fewer_workers(evidence) if evidence.program.worker_key else None
    fix = choices(offer("Start fewer workers", fewer) or "Start fewer worker processes.", more_host_memory(evidence))
    if not evidence.steps_done or evidence.live:
        return Verdict(Cause.DEVICE_FULL, reason, fix)
    grown = Suspect(Cause.LEAK, "The training process has grown with each epoch.", record_next_run(evidence))
    return Verdict(Cause.DEVICE_FULL, f"{reason} Workers had started before, so look for this too:", fix, [grown])
