"""The memory arithmetic: what each known site allocates, and where each figure comes from.

CPU figures are peaks of Paddle's allocator. Paddle itself has not run on a GPU here: a GPU figure is either measured on
a PyTorch port of the same operators, on an NVIDIA H200, or derived. docs/scan.md gives the methods.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .sizes import MIB
from .terms import DeviceKind

__all__ = [
    "ASSIGNERS",
    "DENSE_TRUTH",
    "DEPLOYED_MODELS",
    "GPU_MARGIN",
    "GPU_WORKSPACE",
    "LINE_ATTENTION",
    "MANY_BOXES",
    "MASK_HEADS",
    "SERVER_DETECTOR",
    "UNKNOWN_DETECTION",
    "UNKNOWN_HEAD",
    "Assigner",
    "MaskHead",
    "Network",
    "border_map_bytes",
    "denoising_bytes",
    "is_blown_up",
    "paste_bytes",
    "rle_bytes",
    "text_detector",
]


@dataclass(frozen=True)
class MaskHead:
    """A place where stock PaddleDetection holds instances x original pixels."""

    name: str
    frames: tuple[str, ...]
    """What shows in a traceback that passes through it."""
    cpu: int
    """Peak bytes per instance and original pixel, measured."""
    gpu: int
    """The same on a GPU."""
    output: int
    """Bytes per instance and pixel of the dense result."""
    gpu_measured: bool = False
    """Whether `gpu` was measured on a PyTorch port, and not only derived from the source."""

    def basis(self, device: str) -> str:
        return f"{_origin(device, self.gpu_measured)} for {self.name}"


def _origin(device: str, gpu_measured: bool) -> str:
    if device != DeviceKind.GPU:
        return "measured"
    return "measured through a PyTorch port" if gpu_measured else "derived"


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
UNKNOWN_HEAD = MaskHead("an unknown head, taken to be like MaskPostProcess", (), 80, 24, 4)


def paste_bytes(head: MaskHead, device: str, instances: int, pixels: int, batch: int = 1) -> int:
    """Stock's peak for one image of a batch. The whole batch's result is held meanwhile; on a GPU, the last one's too."""
    held = head.output * (batch - 1 + (batch if device == DeviceKind.GPU else 0))
    return instances * pixels * ((head.gpu if device == DeviceKind.GPU else head.cpu) + held)


def rle_bytes(instances: int, width: int) -> int:
    """A generous figure for the paste to RLE: working memory, and a few characters per column and instance."""
    return (4 << 20) + 8 * instances * width


GPU_WORKSPACE = 150 * MIB
"""What a step takes on a GPU whatever the input, mostly cuDNN's workspace."""
GPU_MARGIN = 1.25
"""Added to what is measured on a GPU, for the workspace and the gaps between the allocator's blocks."""
_DERIVED_MARGIN = 2
"""Where both are known, a measured GPU figure is 1.3 to 2.2 times the derived one, since the allocator reserves more
than it hands out."""


@dataclass(frozen=True)
class Network:
    """Peak bytes per input pixel of one evaluation step."""

    name: str
    cpu: int
    gpu: int
    """What the allocator reserves, which is what must fit on the card."""
    largest: int
    """The largest single activation, which is what a failed request shows."""
    banded: int
    """The least that the exact method needs: the maps that must exist whole, and room for a band."""
    known: bool = True
    gpu_measured: bool = False
    """Whether `gpu` was measured on a PyTorch port, and not only derived."""
    reads_lines: bool = False
    """Whether it is a recogniser, to which `LINE_ATTENTION` applies."""

    def per_pixel(self, device: str) -> int:
        return self.gpu if device == DeviceKind.GPU else self.cpu

    def peak(self, device: str, pixels: int) -> int:
        return _fixed_bytes(device) + pixels * self.per_pixel(device)

    def peak_in_bands(self, device: str, pixels: int) -> int:
        margin = GPU_MARGIN if device == DeviceKind.GPU else 1
        return min(self.peak(device, pixels), _fixed_bytes(device) + int(pixels * self.banded * margin))

    def pixels_within(self, device: str, budget: int) -> int:
        return max(0, budget - _fixed_bytes(device)) // self.per_pixel(device)

    def basis(self, device: str) -> str:
        return f"{self.per_pixel(device):,} bytes a pixel, {_origin(device, self.gpu_measured)} for {self.name}"


def _fixed_bytes(device: str) -> int:
    return GPU_WORKSPACE if device == DeviceKind.GPU else 0


def _derived(name: str, cpu: int, alive: int, largest: int) -> Network:
    """`alive` is the most that is alive at any layer's end on a CPU, plus a quarter for cuDNN. Bands need no more."""
    return Network(name, cpu, _DERIVED_MARGIN * alive, largest, banded=min(cpu, alive))


SERVER_DETECTOR = Network("PP-OCR's server detectors", 5500, 2020, 256, banded=150, gpu_measured=True)
UNKNOWN_DETECTION = replace(_derived("ResNet-50 with FPN", 930, 460, 64), known=False)
_MOBILE = Network("PP-OCR's mobile detectors", 330, 390, 32, banded=60, gpu_measured=True)
# On a GPU these two are given the figures of the PP-OCRv5 detectors that they resemble on a CPU.
_V6_SMALL = Network("PP-OCRv6 small", 246, _MOBILE.gpu, 32, _MOBILE.banded)
_V6_MEDIUM = Network("PP-OCRv6 medium", 5440, SERVER_DETECTOR.gpu, 256, SERVER_DETECTOR.banded)
_TEXT_DETECTORS = {  # by the start of the backbone's name, and the neck
    ("PPHGNet", "LKPAN"): SERVER_DETECTOR,
    ("PPLCNetV4", "RepLKFPN"): _V6_SMALL,
    ("PPLCNetV3", "RSEFPN"): _MOBILE,
    ("RepSVTR", "RSEFPN"): _MOBILE,
    ("MobileNetV3", "RSEFPN"): _MOBILE,
    ("MobileNetV3", "DBFPN"): _MOBILE,
    ("MobileNetV3", "EASTFPN"): _derived("EAST on MobileNetV3", 260, 115, 32),
    ("MobileNetV3", "FPN"): _derived("PSE on MobileNetV3", 1010, 235, 96),
    ("ResNet", "LKPAN"): _derived("DB on ResNet with LKPAN", 5500, 435, 64),
    ("ResNet", "DBFPN"): _derived("DB on ResNet", 920, 620, 64),
    ("ResNet", "FPN"): _derived("PSE on ResNet", 2760, 725, 256),
    ("ResNet", "CTFPN"): _derived("CT", 1360, 335, 128),
    ("ResNet", "FCEFPN"): _derived("FCE", 400, 315, 64),
    ("ResNet", "EASTFPN"): _derived("EAST on ResNet", 1160, 405, 64),
    ("ResNet", "SASTFPN"): _derived("SAST", 1190, 890, 128),
}


DEPLOYED_MODELS = {
    "mobile-det": _MOBILE,
    "server-det": SERVER_DETECTOR,
    "mobile-rec": replace(_derived("PP-OCRv4's mobile recogniser", 320, 320, 64), reads_lines=True),
    "server-rec": replace(_derived("PP-OCRv5's server recogniser", 870, 870, 256), reads_lines=True),
}


def text_detector(backbone: str, neck: str, model_size: str = "") -> Network:
    """The figures for a PaddleOCR detector; the heaviest known ones for a detector that is not known."""
    if backbone == "PPLCNetV4" and model_size == "medium":
        return _V6_MEDIUM
    for (backbone_start, known_neck), network in _TEXT_DETECTORS.items():
        if backbone.startswith(backbone_start) and neck == known_neck:
            return network
    return replace(SERVER_DETECTOR, known=False)


LINE_ATTENTION = 1.25
"""Bytes for each squared pixel of a text line's width: attention with 8 heads over every eighth column. Derived."""


def is_blown_up(source: Sequence[int], resized: Sequence[int]) -> bool:
    """Whether a rule for the short side has made a thin image enormous."""
    return math.prod(resized) > max(8_000_000, 8 * math.prod(source))


DENSE_TRUTH = 3
"""Bytes per instance and pixel while `Poly2Mask` stacks its masks, derived from the source."""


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


MANY_BOXES = 500
"""In one image. From here on, label assignment can be the largest part of a training step."""


def denoising_bytes(layers: int, batch: int, boxes: int, queries: int) -> int:
    """The decoder's self-attention in RT-DETR and DINO, which add two noised queries for each box. Derived."""
    return (32 * layers + 72) * batch * (2 * boxes + queries) ** 2


def border_map_bytes(xs: Sequence[float], ys: Sequence[float], shrink_ratio: float = 0.4) -> int:
    """What stock `MakeBorderMap` takes for one polygon: it works over the padded polygon's whole bounding box."""
    points = [(max(-1e12, min(x, 1e12)), max(-1e12, min(y, 1e12))) for x, y in zip(xs, ys)]
    edges = list(zip(points, points[1:] + points[:1]))
    area = abs(sum(a[0] * b[1] - a[1] * b[0] for a, b in edges)) / 2
    padding = 2 * area * (1 - shrink_ratio**2) / (sum(math.dist(a, b) for a, b in edges) or 1)
    width, height = (max(side) - min(side) + padding + 1 for side in zip(*points))
    return int((4 * len(points) + 65) * width * height)
