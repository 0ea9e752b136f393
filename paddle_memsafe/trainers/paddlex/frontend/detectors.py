"""The costs of PaddleX's text detectors, by the name of the model."""

from __future__ import annotations

from ....pricing import NetworkCosts
from ....scan.spec import ScanSpec
from ...ppocr.costs import text_detector

__all__ = ["price_detector"]

_PARTS = {  # the backbone, the neck and the size
    "PP-OCRv3_mobile_det": ("MobileNetV3", "RSEFPN"),
    "PP-OCRv3_server_det": ("ResNet_vd", "LKPAN"),
    "PP-OCRv4_mobile_det": ("PPLCNetV3", "RSEFPN"),
    "PP-OCRv4_server_det": ("PPHGNet_small", "LKPAN"),
    "PP-OCRv5_mobile_det": ("PPLCNetV3", "RSEFPN"),
    "PP-OCRv5_server_det": ("PPHGNetV2_B4", "LKPAN"),
    "PP-OCRv6_tiny_det": ("PPLCNetV4", "RepLKFPN", "tiny"),
    "PP-OCRv6_small_det": ("PPLCNetV4", "RepLKFPN", "small"),
    "PP-OCRv6_medium_det": ("PPLCNetV4", "RepLKPAN", "medium"),
}


def price_detector(model: str, spec: ScanSpec) -> NetworkCosts:
    """A detector that is not known gets the heaviest figures, and `spec` then says so."""
    network = text_detector(*_PARTS.get(model.replace("_seal_det", "_det"), ("", "")))
    if not network.known:
        spec.caveat = " This network is not known, so this is the cautious case."
        spec.not_examined.append(f"the own cost of {model} (it is priced as {network.name})")
    return network
