"""The memory arithmetic: what each known site allocates, and where each figure comes from."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["MASK_HEADS", "MaskHead"]


@dataclass(frozen=True)
class MaskHead:
    """A place where stock PaddleDetection holds instances x original pixels."""

    name: str
    frames: tuple[str, ...]
    """What shows in a traceback that passes through it."""
    cpu: int
    """Peak bytes per instance and original pixel, measured."""
    gpu: int
    """The same on a GPU, derived from the source."""
    output: int
    """Bytes per instance and pixel of the dense result."""


MASK_HEADS = {
    head.name: head
    for head in (
        MaskHead("SparsePostProcess", ("queryinst.py",), 80, 20, 1),
        MaskHead("MaskPostProcess", ("paste_mask", "mask_post_process"), 80, 24, 4),
        MaskHead("DETRPostProcess", ("_mask_postprocess", "detr.py"), 16, 16, 4),
        MaskHead("SOLOv2Head", ("get_seg_single",), 9, 9, 1),
        MaskHead("PPYOLOEInsHead", ("ppyoloe_ins_head.py",), 9, 9, 4),
    )
}
