"""Failures that no input causes: an engine or a worker process could not start."""

from __future__ import annotations

from typing import NamedTuple

from ..findings import Suspect
from ..shortages import Reporter
from ..terms import Cause
from ..trainers.cases import Verdict
from .advice import choices, fewer_workers, offer, record_next_run
from .evidence import Evidence
from .frames import is_loading, is_starting_a_process
from .system_tools import card_tool, free_the_card, more_host_memory

__all__ = ["failed_start"]

_CONFIG = "paddleocr genai_server takes these keys in a YAML file: --backend_config FILE"


class _Server(NamedTuple):
    """A server of language models. It takes a share of the card when it starts, and fills that with its cache."""

    name: str
    signs: str
    """A pattern for the paths of its frames, or for what it puts before each line."""
    no_cache: Reporter
    share: str
    sizes: str
    """The keys that bound its batch."""


_VLLM_SIZES = "max-num-batched-tokens, max-num-seqs or max-model-len"
_VLLM = _Server("vLLM", r"(?:^|/)vllm/|\(EngineCore", Reporter.VLLM_CACHE, "gpu-memory-utilization", _VLLM_SIZES)
_SERVERS = (
    _VLLM,
    _Server(
        "SGLang",
        r"(?:^|/)sglang/",
        Reporter.SGLANG_CACHE,
        "mem-fraction-static",
        "max-prefill-tokens or context-length",
    ),
    _Server(
        "FastDeploy",
        r"(?:^|/)fastdeploy/(?:worker|model_executor)/",
        Reporter.FASTDEPLOY_CACHE,
        "gpu-memory-utilization",
        _VLLM_SIZES,
    ),
)


def failed_start(evidence: Evidence) -> Verdict | None:
    verdicts = (_language_server(server, evidence) for server in _SERVERS)
    return _share_in_use(evidence) or next(filter(None, verdicts), None) or _tensorrt(evidence) or _worker(evidence)


def _share_in_use(evidence: Evidence) -> Verdict | None:
    if evidence.shortage.reporter is not Reporter.VLLM_SHARE:
        return None
    reason = "vLLM takes a fixed share of the whole card when it starts, and other processes hold part of that."
    lower = "Or lower gpu-memory-utilization, to less than the share of the card that is free."
    return Verdict(Cause.OTHER_PROCESS, reason, choices(free_the_card(evidence), lower, _CONFIG))


def _language_server(server: _Server, evidence: Evidence) -> Verdict | None:
    name, reporter = server.name, evidence.shortage.reporter
    smaller = f"Lower {server.sizes}."
    if reporter is server.no_cache:
        reason = (
            f"{name} could not start. The model and its working memory left too little of {name}'s share of the card "
            "for the KV cache. No page had been read."
        )
        higher = f"Raise {server.share}, as far as {card_tool(evidence)} shows that the card is free."
        return Verdict(Cause.DEVICE_FULL, reason, choices(higher, smaller, _CONFIG))
    is_warming_up = server is _VLLM and reporter is Reporter.VLLM_WARM_UP
    if not (is_warming_up or (evidence.on_gpu and evidence.trace.mentions(server.signs))):
        return None
    if is_loading(evidence.trace):
        reason = f"{name} could not load the model's weights. The card is too small, or other processes hold it."
        return Verdict(Cause.DEVICE_FULL, reason, free_the_card(evidence))
    reason = f"{name}'s batch did not fit beside its model and its KV cache. No guard covers {name}."
    lower = f"Lower {server.share}, which makes the cache smaller, and check the card with {card_tool(evidence)}."
    return Verdict(Cause.DEVICE_FULL, reason, choices(smaller, lower, _CONFIG))


def _tensorrt(evidence: Evidence) -> Verdict | None:
    if evidence.shortage.reporter is not Reporter.TENSORRT:
        return None
    reason = (
        "TensorRT takes memory for the largest shape that it is set up for, when it builds or loads an engine. "
        "If the program went on, TensorRT only skipped a kernel that did not fit."
    )
    fix = choices(
        "Lower the largest of TensorRT's dynamic shapes, its batch size or its workspace. Then delete the cached engine.",
        f"Build the engine on an empty card: {free_the_card(evidence)}",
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
