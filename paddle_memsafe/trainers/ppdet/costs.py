"""What PaddleDetection's networks, mask heads and assigners cost. docs/scan.md gives the methods."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...pricing import MaskHead, derived_costs

__all__ = ["ASSIGNERS", "MASK_HEADS", "UNKNOWN_DETECTION", "UNKNOWN_HEAD", "Assigner", "denoising_bytes"]

UNKNOWN_DETECTION = replace(derived_costs("ResNet-50 with FPN", 930, 460, 64), known=False)

MASK_HEADS = {
    head.name: head
    for head in (
        MaskHead("SparsePostProcess", ("queryinst.py",), 80, 20, 1),
        MaskHead("MaskPostProcess", ("paste_mask", "mask_post_process"), 80, 24, 4, gpu_measured=True),
        MaskHead("DETRPostProcess", ("_mask_postprocess", "detr.py"), 16, 16, 4),
        MaskHead("SOLOv2Head", ("get_seg_single",), 9, 9, 1),
        MaskHead("PPYOLOEInsHead", ("ppyoloe_ins_head.py",), 9, 9, 4),
    )
}
UNKNOWN_HEAD = MaskHead("an unknown head, taken to be like MaskPostProcess", (), 80, 24, 4, known=False)


@dataclass(frozen=True)
class Assigner:
    """Code in PaddleDetection that matches boxes to anchors, and holds values for every pair of them."""

    name: str
    frame: str
    """What shows in a traceback that passes through it."""
    per_pair: int
    """Peak bytes for one box and one anchor. Padding costs as much as a box."""
    is_guarded: bool = True
    """Whether `targets: bounded` covers it. If not, `per_pair` is taken from the one that it resembles."""


ASSIGNERS = {
    assigner.name: assigner
    for assigner in (
        Assigner("TaskAlignedAssigner_CR", "task_aligned_assigner_cr.py", 76, is_guarded=False),
        Assigner("RotatedTaskAlignedAssigner", "rotated_task_aligned_assigner.py", 76, is_guarded=False),
        Assigner("FCOSRAssigner", "fcosr_assigner.py", 76, is_guarded=False),
        Assigner("SimOTAAssigner", "simota_assigner.py", 41, is_guarded=False),
        Assigner("UniformAssigner", "uniform_assigner.py", 41, is_guarded=False),
        Assigner("libra_label_box", "in libra_label_box", 41, is_guarded=False),
        Assigner("TaskAlignedAssigner", "task_aligned_assigner.py", 76),
        Assigner("ATSSAssigner", "atss_assigner.py", 61),
        Assigner("label_box", "in label_box", 41),
        Assigner("HungarianMatcher", "matchers.py", 64),
    )
}


def denoising_bytes(layers: int, batch: int, boxes: int, queries: int) -> int:
    """The decoder's self-attention in RT-DETR and DINO, which add two noised queries for each box. Derived."""
    return (32 * layers + 72) * batch * (2 * boxes + queries) ** 2
