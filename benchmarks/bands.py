"""Exact evaluation in bands, with stock and tiles beside it: bytes a pixel, time, and the difference in the output.

The least budget is found, not given: it grows from almost nothing to what each refusal asks for. Time is measured in a
budget of twice the target. Sizes count the input and the output.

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
MAX_PLANNING_SECONDS = 10


class Case(NamedTuple):
    side: int
    """4 MP, or the most that stock fits in 12 GiB."""
    bytes_per_pixel: int
    checkout: str = ""


CASES = {
    "mobile": Case(2048, 60),
    "server": Case(1408, 150),
    "PP-OCRv5_mobile_det": Case(2048, 60, "PADDLEOCR"),
    "PP-OCRv5_server_det": Case(1408, 150, "PADDLEOCR"),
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
    from paddle_memsafe.guards.arguments import leaves
    from paddle_memsafe.guards.tiles import run_tiled
    from paddle_memsafe.integrations.frameworks.paddle.bands import tracer
    from paddle_memsafe.probes.allocator import Allocator
    from tests.support.networks import calibrated

    def timed(run):
        """Processor time, since other work on the machine would blur the ratios."""
        began = time.process_time()
        return leaves(run())[0], time.process_time() - began

    def peak():
        return (allocator.peaks()["cpu"] - start) / side**2

    def timed_plan(*args, stock=tracer.plan):
        began = time.process_time()
        try:
            return stock(*args)
        finally:
            planning.append(time.process_time() - began)

    def difference(output):
        return float(np.abs(output - stock).max() / np.ptp(stock))

    paddle.seed(0)
    paddle.set_grad_enabled(False)
    side, allocator, network = CASES[name].side, Allocator.find(), calibrated(build(name), (64, 64))
    start, planning, tracer.plan = allocator.sizes()["cpu"], [], timed_plan
    x = paddle.randn([1, 3, side, side])
    budget, given = 16 << 20, 12 * side**2
    while True:
        try:
            tightest = np.array(timed(lambda: paddle_memsafe.protect(network, budget=budget)(x))[0])  # noqa: B023
            break
        except paddle_memsafe.BudgetError as error:
            budget = int(1.01 * error.needed)
    result = {"least": max(peak(), (budget + given) / side**2)}
    paddle_memsafe.disable()
    planning.clear()
    budget = 2 * CASES[name].bytes_per_pixel * side**2 - given
    ours, result["seconds"] = timed(lambda: paddle_memsafe.protect(network, budget=budget)(x))
    ours = np.array(ours)  # Paddle counts the array that `numpy` makes
    paddle_memsafe.disable()
    stock, result["stock_seconds"] = timed(lambda: network(x))
    stock, result["stock"] = np.array(stock), peak()
    result.update(difference=max(difference(ours), difference(tightest)), planning=sum(planning))
    if CASES[name].checkout != "PADDLESEG":

        def predict(rows, columns):
            return {0: np.array(leaves(network(x[:, :, rows, columns]))[0])}

        tile = max(320**2, int(budget / result["stock"]))  # smaller tiles would be mostly overlap
        tiled, seconds = timed(lambda: run_tiled(predict, (side, side), tile))
        result["tiles"] = f"{seconds / result['stock_seconds']:.2f}x, differs by {difference(tiled):.1g}"
    print("RESULT", json.dumps(result))


def compare(name):
    case = CASES[name]
    found = python("-m", "benchmarks.bands", "--measure", name, cwd=ROOT, cap=16 * GIB, timeout=3000).result
    ratio = found["seconds"] / found["stock_seconds"]
    row = [
        f"{name}, {case.side}x{case.side}",
        f"{found['stock']:,.0f} to {found['least']:,.0f} (at most {case.bytes_per_pixel})",
        f"{ratio:.2f}x of {found['stock_seconds']:.0f} s",
        f"{found['planning']:.1f} s",
        f"{found['difference']:.1g}",
        found.get("tiles", ""),
    ]
    is_quick = (ratio <= MAX_TIME or case.checkout == "PADDLESEG") and found["planning"] <= MAX_PLANNING_SECONDS
    return row, found["least"] <= case.bytes_per_pixel and is_quick and found["difference"] <= MAX_DIFFERENCE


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
        "",
    ]
    return row, stock_fails and is_exact


def main():
    if sys.argv[1:2] == ["--measure"]:
        return measure(sys.argv[2])
    names = sys.argv[1:] or [name for name, case in CASES.items() if not case.checkout or case.checkout in os.environ]
    rows, met = zip(*(photo() if name == "photo" else compare(name) for name in names))
    return finish(["Network", "Bytes a pixel", "Time", "Planning", "Difference", "Tiles"], rows, all(met))


if __name__ == "__main__":
    main()
