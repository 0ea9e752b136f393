"""A PaddleDetection config as a plan."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence

from ..costs import MASK_HEADS, UNKNOWN_DETECTION, MaskHead
from ..errors import MemSafeError
from ..findings import Finding
from .config import Config
from .labels import Source
from .plan import Plan, Split, option
from .resize import reaches_a_resize, resize_rule, transforms_of

__all__ = ["plan_detection"]

_FORMATS = {"COCODataSet": "coco", "SemiCOCODataSet": "coco", "COCOInstSegDataset": "coco", "VOCDataSet": "voc"}
_READER_KEYS = ("sample_transforms", "batch_transforms", "batch_size", "use_shared_memory", "collate_batch")


def plan_detection(config: Config, plan: Plan, splits: Sequence[str]) -> None:
    plan.use_gpu = bool(config.get("use_gpu"))
    plan.model = config.get("architecture", str, "unknown architecture")
    for name in splits:
        if split := _split(config, plan, name):
            plan.splits.append(split)
    for word in config.lost_options:
        message = f"PaddleDetection drops -o {word}, because a later word shares its first two keys."
        fix = "Give them as one word, as in -o 'A.b={c: 1, d: 2}'"
        plan.findings.append(Finding("ignored-setting", "warning", message, fix))


def _split(config: Config, plan: Plan, name: str) -> Split | None:
    dataset, reader = f"{name.title()}Dataset", f"{name.title()}Reader"
    if not config.get(dataset, dict):
        return None
    kind = config.get(f"{dataset}.name", str, "COCODataSet")
    if kind not in _FORMATS:
        message = f"{dataset} is a {kind}, which is not supported, so it was not scanned."
        plan.findings.append(Finding("unsupported", "info", message, "paddle-memsafe scan --images DIR"))
        return None
    root = config.get(f"{dataset}.dataset_dir", str, "")
    labels = config.get(f"{dataset}.anno_path", str)
    if not labels:
        raise MemSafeError(f"{config.path}: {dataset} has no anno_path")
    images = os.path.join(root, str(config.get(f"{dataset}.image_dir", (str, int), "")))
    lists = {key: config.get(key, list, []) for key in (f"{reader}.sample_transforms", f"{reader}.batch_transforms")}
    transforms = [
        transform for key, items in lists.items() for transform in transforms_of(items, f"{config.path}: {key}")
    ]
    split = Split(
        name,
        [Source(_FORMATS[kind], images, os.path.join(root, labels))],
        labels_key=f"{dataset}.anno_path",
        resize=resize_rule(transforms, False, config.path),
        batch=max(1, config.get(f"{reader}.batch_size", int, 1)),
        workers=config.get("worker_num", int, 0),
        shared_memory_key=f"{reader}.use_shared_memory" if config.get(f"{reader}.use_shared_memory") else None,
    )
    if name == "eval":
        split.network = UNKNOWN_DETECTION
        split.head, split.instances = _mask_head(config, plan)
        split.resize_fix = lambda side: _limited(f"{reader}.sample_transforms", config, side)
    names = [transform for transform, _ in transforms]
    if "Poly2Mask" in names:
        at = names.index("Poly2Mask")
        split.mask_size = resize_rule(transforms[:at], False, config.path)
        split.masks_boundable = reaches_a_resize(transforms[at + 1 :])
    for key in config.get(reader, dict, {}):
        near = difflib.get_close_matches(str(key), _READER_KEYS, 1, 0.8)
        if near and key not in _READER_KEYS and (value := config.get(reader)[key]) != config.get(f"{reader}.{near[0]}"):
            fix, details = plan.with_options(option(f"{reader}.{near[0]}", value))
            message = f"{reader}.{key} is silently ignored; did you mean {near[0]}?"
            plan.findings.append(Finding("ignored-setting", "warning", message, fix, details=details))
    return split


def _limited(key: str, config: Config, side: int) -> str:
    others = [item for item in config.get(key, list, []) if "Resize" not in item]
    return option(key, [*others[:1], {"Resize": {"target_size": [side, side], "keep_ratio": True}}, *others[1:]])


def _mask_head(config: Config, plan: Plan) -> tuple[MaskHead | None, int]:
    """The head that enlarges masks, and the most instances that it is given for an image."""
    architecture = plan.model
    parts = {value for value in config.get(architecture, dict, {}).values() if isinstance(value, str)}
    shared_masks = config.get("with_mask") or config.get(f"{architecture}.with_mask")
    if architecture == "MaskRCNN" or "MaskPostProcess" in parts:
        name, count = "MaskPostProcess", config.get("BBoxPostProcess.nms.keep_top_k", int, 100)
        count = count if count > 0 else config.get("RPNHead.test_proposal.post_nms_top_n", int, 1000)
    elif architecture == "QueryInst":
        name, count = "SparsePostProcess", config.get("SparsePostProcess.num_proposals", int, 100)
    elif architecture == "SOLOv2":
        name, count = "SOLOv2Head", config.get("MaskMatrixNMS.post_nms_top_n", int, 100)
    elif "PPYOLOEInsHead" in parts:
        name, count = "PPYOLOEInsHead", config.get("PPYOLOEInsHead.nms.keep_top_k", int, 300)
    elif architecture == "DETR" and shared_masks:
        name, count = "DETRPostProcess", config.get("DETRPostProcess.num_top_queries", int, 100)
        if not config.trainer_has("ppdet/modeling/post_process.py", "mask_stride"):
            # Release 2.7 enlarges every query before it picks the best.
            count = max(count, config.get(f"{config.get('DETR.transformer')}.num_queries", int, 300))
            plan.caveat = " Every query is counted, as in release 2.7: the cautious case."
    elif shared_masks or any("mask" in part.lower() for part in (architecture, *parts)):
        plan.caveat = " This mask head is not known, so this is the cautious case, and no guard covers it."
        return MaskHead("an unknown head", (), 80, 24, 4), 100
    else:
        return None, 0
    return MASK_HEADS[name], count
