"""Exact evaluation in bands, with stock beside it: bytes a pixel, time, and the difference in the output.

Name cases to run only those. With PADDLEOCR or PADDLESEG set to a checkout, its networks are added.
`photo` is not run by default: it evaluates a 13 MP photo with the server detector under an 8 GiB cap.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import finish
from paddle_memsafe.sizes import GIB, format_bytes
from tests.support.ocr_project import PHONE_PHOTO, run_tool, write_config
from tests.support.process import ROOT, python

MAX_TIME = 1.3
MAX_DIFFERENCE = 1e-4


class Case(NamedTuple):
    side: int
    """4 MP, or the most that stock fits in 12 GiB."""
    bytes_per_pixel: int
    checkout: str = ""


CASES = {
    "mobile": Case(2048, 110),
    "server": Case(1408, 450),
    "PP-OCRv5_mobile_det": Case(2048, 110, "PADDLEOCR"),
    "PP-OCRv5_server_det": Case(1408, 450, "PADDLEOCR"),
    "UNet": Case(1024, 1400, "PADDLESEG"),
    "PPLiteSeg": Case(2048, 130, "PADDLESEG"),
}


def build(name):
    """`mobile` and `server` are PaddleX's PP-OCRv5 detectors."""
    if not CASES[name].checkout:
        from tests.support import ocr_parts

        return ocr_parts.V5(name)
    checkout = Path(os.environ[CASES[name].checkout])
    sys.path.insert(0, str(checkout))
    if CASES[name].checkout == "PADDLESEG":
        from paddleseg import models

        return models.UNet(2) if name == "UNet" else models.PPLiteSeg(19, models.backbones.STDC1())
    import yaml
    from ppocr.modeling.architectures import build_model

    return build_model(yaml.safe_load((checkout / f"configs/det/PP-OCRv5/{name}.yml").read_text())["Architecture"])


def measure(name):
    """In a fresh process, with bands first, so that Paddle's own peak counter shows each peak, probing included."""
    import pyclipper  # noqa: F401  (Paddle 2.6 crashes if this loads after it)

    # isort: split
    import paddle

    import paddle_memsafe
    from paddle_memsafe.guards.bands.arguments import leaves
    from paddle_memsafe.probes.allocator import Allocator
    from tests.support.networks import calibrated

    def timed():
        began = time.perf_counter()
        output = leaves(network(x))[0]
        return output, time.perf_counter() - began, (allocator.peaks()["cpu"] - start) / side**2

    paddle.seed(0)
    paddle.set_grad_enabled(False)
    side, allocator, network = CASES[name].side, Allocator.find(), calibrated(build(name), (64, 64))
    x = paddle.randn([1, 3, side, side])
    start = allocator.sizes()["cpu"]
    paddle_memsafe.protect(network, budget=CASES[name].bytes_per_pixel * side**2)
    first_seconds = timed()[1]
    ours, seconds, size = timed()
    ours = ours.numpy().copy()  # Paddle counts the array that `numpy` makes
    paddle_memsafe.disable()
    stock, stock_seconds, stock_size = timed()
    difference = float(np.abs(ours - stock.numpy()).max() / np.ptp(ours))
    print("RESULT", json.dumps([stock_size, size, stock_seconds, seconds, first_seconds, difference]))


def compare(name):
    case = CASES[name]
    run = python("-m", "benchmarks.bands", "--measure", name, cwd=ROOT, cap=16 * GIB, timeout=3000)
    stock_size, size, stock_seconds, seconds, first_seconds, difference = run.result
    row = [
        f"{name}, {case.side}x{case.side}",
        f"{stock_size:,.0f} to {size:,.0f} (at most {case.bytes_per_pixel})",
        f"{seconds / stock_seconds:.2f}x of {stock_seconds:.0f} s",
        f"{first_seconds:.0f} s",
        f"{difference:.1g}",
    ]
    is_quick = seconds <= MAX_TIME * stock_seconds or case.checkout == "PADDLESEG"
    return row, size <= case.bytes_per_pixel and is_quick and difference <= MAX_DIFFERENCE


def photo():
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), [PHONE_PHOTO], net={"name": "V5"})
        stock, ours = (run_tool(folder, "eval", protected=on, cap=8 * GIB, timeout=3000) for on in (False, True))
    stock_fails, is_exact = "MemoryError" in stock.err + stock.out, "1 exact (1 in bands)" in ours.out
    sizes = f"{'MemoryError' if stock_fails else 'fits'} to {format_bytes(ours.peak_rss)} resident"
    row = [
        "server, 4208x3120, 8 GiB cap",
        sizes,
        "",
        f"{ours.result['seconds']:.0f} s",
        "in bands" if is_exact else "?",
    ]
    return row, stock_fails and is_exact


def main():
    if sys.argv[1:2] == ["--measure"]:
        return measure(sys.argv[2])
    names = sys.argv[1:] or [name for name, case in CASES.items() if not case.checkout or case.checkout in os.environ]
    rows, met = zip(*(photo() if name == "photo" else compare(name) for name in names))
    return finish(["Network", "Bytes a pixel", "Time", "First call", "Difference"], rows, all(met))


if __name__ == "__main__":
    main()
