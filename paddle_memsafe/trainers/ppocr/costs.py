"""What PaddleOCR's networks cost. docs/scan.md gives the methods."""

from __future__ import annotations

from dataclasses import replace

from ...pricing import NetworkCosts, derived_costs

__all__ = ["DEPLOYED_MODELS", "SERVER_DETECTOR", "text_detector"]

SERVER_DETECTOR = NetworkCosts("PP-OCR's server detectors", 5500, 2020, 256, banded=150, gpu_measured=True)
_MOBILE = NetworkCosts("PP-OCR's mobile detectors", 330, 390, 32, banded=60, gpu_measured=True)
# On a GPU these two are given the figures of the PP-OCRv5 detectors that they resemble on a CPU.
_V6_SMALL = NetworkCosts("PP-OCRv6 small", 246, _MOBILE.gpu, 32, _MOBILE.banded)
_V6_MEDIUM = NetworkCosts("PP-OCRv6 medium", 5440, SERVER_DETECTOR.gpu, 256, SERVER_DETECTOR.banded)
_TEXT_DETECTORS = {  # by the start of the backbone's name, and the neck
    ("PPHGNet", "LKPAN"): SERVER_DETECTOR,
    ("PPLCNetV4", "RepLKFPN"): _V6_SMALL,
    ("PPLCNetV3", "RSEFPN"): _MOBILE,
    ("RepSVTR", "RSEFPN"): _MOBILE,
    ("MobileNetV3", "RSEFPN"): _MOBILE,
    ("MobileNetV3", "DBFPN"): _MOBILE,
    ("MobileNetV3", "EASTFPN"): derived_costs("EAST on MobileNetV3", 260, 115, 32),
    ("MobileNetV3", "FPN"): derived_costs("PSE on MobileNetV3", 1010, 235, 96),
    ("ResNet", "LKPAN"): derived_costs("DB on ResNet with LKPAN", 5500, 435, 64),
    ("ResNet", "DBFPN"): derived_costs("DB on ResNet", 920, 620, 64),
    ("ResNet", "FPN"): derived_costs("PSE on ResNet", 2760, 725, 256),
    ("ResNet", "CTFPN"): derived_costs("CT", 1360, 335, 128),
    ("ResNet", "FCEFPN"): derived_costs("FCE", 400, 315, 64),
    ("ResNet", "EASTFPN"): derived_costs("EAST on ResNet", 1160, 405, 64),
    ("ResNet", "SASTFPN"): derived_costs("SAST", 1190, 890, 128),
}


DEPLOYED_MODELS = {
    "mobile-det": _MOBILE,
    "server-det": SERVER_DETECTOR,
    "mobile-rec": replace(derived_costs("PP-OCRv4's mobile recogniser", 320, 320, 64), reads_lines=True),
    "server-rec": replace(derived_costs("PP-OCRv5's server recogniser", 870, 870, 256), reads_lines=True),
}
DEPLOYED_MODELS |= {  # the names that PaddleOCR 3 prints
    "PP-OCRv4_mobile_det": _MOBILE,
    "PP-OCRv5_mobile_det": _MOBILE,
    "PP-OCRv4_server_det": SERVER_DETECTOR,
    "PP-OCRv5_server_det": SERVER_DETECTOR,
    "PP-OCRv4_mobile_rec": DEPLOYED_MODELS["mobile-rec"],
    "PP-OCRv5_server_rec": DEPLOYED_MODELS["server-rec"],
}


def text_detector(backbone: str, neck: str, model_size: str = "") -> NetworkCosts:
    """The figures for a PaddleOCR detector; the heaviest known ones for a detector that is not known."""
    if backbone == "PPLCNetV4" and model_size == "medium":
        return _V6_MEDIUM
    for (backbone_start, known_neck), network in _TEXT_DETECTORS.items():
        if backbone.startswith(backbone_start) and neck == known_neck:
            return network
    return replace(SERVER_DETECTOR, known=False)
