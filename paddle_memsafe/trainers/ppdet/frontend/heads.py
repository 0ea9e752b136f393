"""Recognises the mask head of a PaddleDetection config."""

from __future__ import annotations

from ....pricing import MaskHead
from ....scan.config import Config
from ....scan.spec import ScanSpec
from ..costs import MASK_HEADS, UNKNOWN_HEAD

__all__ = ["mask_head"]


def mask_head(config: Config, spec: ScanSpec) -> tuple[MaskHead | None, int]:
    """The head that enlarges masks, if there is one, and the most instances that it is given for an image."""
    architecture = config.get("architecture", str, "")
    parts = {value for value in config.get(architecture, dict, {}).values() if isinstance(value, str)}
    with_mask = config.get("with_mask") or config.get(f"{architecture}.with_mask")
    detr_post_process = config.get("DETR.post_process", default="DETRPostProcess")
    if architecture == "MaskRCNN" or "MaskPostProcess" in parts:
        name, count = "MaskPostProcess", config.get("BBoxPostProcess.nms.keep_top_k", int, 100)
        if count <= 0:
            count = config.get("RPNHead.test_proposal.post_nms_top_n", int, 1000)
    elif architecture == "QueryInst":
        name, count = "SparsePostProcess", config.get("SparsePostProcess.num_proposals", int, 100)
    elif architecture == "SOLOv2":
        name, count = "SOLOv2Head", config.get("MaskMatrixNMS.post_nms_top_n", int, 100)
    elif "PPYOLOEInsHead" in parts:
        name, count = "PPYOLOEInsHead", config.get("PPYOLOEInsHead.nms.keep_top_k", int, 300)
    elif architecture == "DETR" and with_mask and detr_post_process == "DETRPostProcess":
        name, count = "DETRPostProcess", config.get("DETRPostProcess.num_top_queries", int, 100)
        if not config.trainer_has("ppdet/modeling/post_process.py", "mask_stride"):
            # Release 2.7 enlarges every query before it picks the best.
            count = max(count, config.get(f"{config.get('DETR.transformer')}.num_queries", int, 300))
            spec.caveat = " Every query is counted, as in release 2.7: the cautious case."
    elif with_mask or any("mask" in part.lower() for part in (architecture, *parts)):
        spec.caveat = " This mask head is not known, so this is the cautious case, and no guard covers it."
        return UNKNOWN_HEAD, config.get(f"{detr_post_process}.num_top_queries", int, 100)
    else:
        return None, 0
    return MASK_HEADS[name], count
