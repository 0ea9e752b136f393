"""Requests that an inference engine refused by a limit of its own, though the device may have had room."""

from __future__ import annotations

from ..shortages import Reporter
from ..sizes import MIB
from ..terms import Cause
from ..trainers.cases import Verdict
from .advice import choices, smaller_input
from .evidence import Evidence

__all__ = ["engine_limit"]

_ORDINARY_REQUEST = 128 * MIB


def engine_limit(evidence: Evidence) -> Verdict | None:
    shortage = evidence.shortage
    if shortage.reporter is Reporter.OPENVINO_LIMIT:
        reason = (
            "That is more than OpenVINO may take on this GPU in one piece, so freeing memory cannot help. "
            "The likely cause is a large input or batch. No guard covers OpenVINO."
        )
        fix = choices("Scale the input down, or pass fewer inputs at a time.", "Or run this model on the CPU.")
        return Verdict(Cause.INPUT_TOO_LARGE, reason, fix)
    if shortage.reporter is not Reporter.ONNX_LIMIT:
        return None
    reason = "ONNX Runtime reached the limit that it was given, so the device may have room. No guard covers it."
    higher = "Raise gpu_mem_limit in the options of its CUDA provider, or leave that option out."
    if (shortage.requested or 0) <= _ORDINARY_REQUEST:
        return Verdict(Cause.DEVICE_FULL, reason, higher)
    return Verdict(Cause.INPUT_TOO_LARGE, reason, choices(higher, smaller_input(evidence)))
