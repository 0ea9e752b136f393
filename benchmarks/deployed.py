"""Deployed PaddleOCR with released weights: a service's memory between calls, and 12 MP pages in bands.

`service [CALLS]`, `page [SCAN ...]` or `detector` runs only that part. The two services run at the same time, so that
noise hits both alike.
"""

import functools
import hashlib
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import finish
from paddle_memsafe.sizes import GIB, format_bytes
from tests.support.ocr_project import sparse_text_page
from tests.support.process import CLI, python

A4 = (3508, 2480)
PAGE = (3000, 4000)
CAP = 2 * GIB


def serve(calls):
    """Receipts, labels and screenshots, with an A4 scan as every 50th call."""
    from tests.support.deployed import reader

    read, process, rng = reader(2), psutil.Process(), np.random.default_rng(0)
    loaded, digest, seconds, sizes = process.memory_info().rss, hashlib.sha256(), 0.0, []
    for call in range(calls):
        size = A4 if call % 50 == 25 else rng.integers(200, 1100, 2).tolist()
        image = np.asarray(sparse_text_page(size, lines=30 if size == A4 else 4, seed=call))
        began = time.perf_counter()
        digest.update(repr(read(image)).encode())
        seconds += time.perf_counter() - began
        del image
        sizes.append(process.memory_info().rss)
    print("RESULT", json.dumps([loaded, sizes[-1], max(sizes), seconds, digest.hexdigest()]))


def service(folder, calls):
    def run(launcher):
        return python(*launcher, "-m", "benchmarks.deployed", "--serve", calls, cwd=folder, timeout=3000).result

    with ThreadPoolExecutor(2) as pool:
        stock, ours = pool.map(run, [[], [*CLI, "run"]])
    rows = [
        [
            f"{calls} calls, {name}",
            f"{last / loaded:.2f}x of {format_bytes(loaded)}; at most {most / loaded:.2f}x",
            f"{seconds:.0f} s",
        ]
        for name, (loaded, last, most, seconds, _) in {"stock": stock, "protected": ours}.items()
    ]
    rows.append(
        [
            "Protected, over stock",
            "identical results" if ours[4] == stock[4] else "DIFFERENT",
            f"{ours[3] / stock[3]:.2f}x",
        ]
    )
    return rows, ours[1] <= 1.5 * ours[0] and ours[3] <= 1.1 * stock[3] and ours[4] == stock[4]


def read_pages(folder, api, names, protected=False, cap=12 * GIB):
    options = {"det_limit_side_len": 4000} if api == 2 else {}
    code = f"import deployed, json; print('RESULT', json.dumps([*map(deployed.reader({api}, **{options}), {names})]))"
    (folder / "read.py").write_text(code)
    return python(*([*CLI, "run"] if protected else []), "read.py", cwd=folder, cap=cap, timeout=3000)


def pages(folder, scans):
    """A drawn page, and the given scans enlarged to as many pixels. Boxes and text must be those of an uncapped run."""
    images = [sparse_text_page(PAGE, lines=40)]
    images += [Image.open(scan).convert("RGB") for scan in scans]
    names = [f"{index}.png" for index in range(len(images))]
    for name, image in zip(names, images):
        image.resize(PAGE if image.height > image.width else PAGE[::-1]).save(folder / name, compress_level=1)
    rows, met = [], True
    for api in (2, 3):
        uncapped, stock = read_pages(folder, api, names), read_pages(folder, api, names, cap=CAP)
        ours = read_pages(folder, api, names, protected=True, cap=CAP)
        total, banded = sum(map(len, uncapped.result)), ours.err.count("ran in bands")
        identical = sum(line in found for found, lines in zip(ours.result, uncapped.result) for line in lines)
        capped = f"{api}.x, {format_bytes(CAP)} cap"
        rows += [
            [f"{api}.x, uncapped", format_bytes(uncapped.peak_rss), f"{total} lines on {len(names)} pages"],
            [f"{capped}, stock", "fails" if stock.status else "fits", ""],
            [f"{capped}, protected", format_bytes(ours.peak_rss), f"{identical} identical; {banded} pages in bands"],
        ]
        met &= stock.status != 0 and ours.result == uncapped.result and banded == len(names)
    return rows, met


def detect(mode, per_pixel):
    """Runs PaddleOCR 2's detector twice on a 12 MP input. The input counts towards the budget and the peak."""
    import paddle_memsafe
    from paddle_memsafe.integrations.ppocr import deployment
    from paddle_memsafe.integrations.shared.deployed import detection
    from paddle_memsafe.probes.heap import trim_heap
    from tests.support.deployed import paddleocr_2

    paddle_memsafe.enable(monitor=False)
    detector = paddleocr_2().text_detector
    run_model = functools.partial(deployment._run_model, detector)
    page = np.asarray(sparse_text_page((3008, 4000), lines=40))
    x, pixels = np.ascontiguousarray(page.transpose(2, 0, 1)[None] / np.float32(128) - 1), page.size // 3
    run_model(x[..., :64, :64].copy())

    def run(budget):
        if mode == "stock":
            return run_model(x)
        paddle_memsafe.enable(budget=budget, oversize=mode, monitor=False)
        return detection.detect(deployment._predictor_of(detector), run_model, x, is_stitchable=True).output

    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, seconds = psutil.Process().memory_info().rss - x.nbytes, []
    while len(seconds) < 2:
        began = time.process_time()
        try:
            digest = hashlib.sha256(run(per_pixel * pixels - x.nbytes)[0]).hexdigest()
            seconds.append(time.process_time() - began)
        except paddle_memsafe.BudgetError:
            per_pixel += 1
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 - before
    print("RESULT", json.dumps([per_pixel, peak / pixels, *seconds, digest]))


def detector(folder):
    """The least budget is found by raising one of 14 bytes a pixel until the input is no longer refused."""
    cases = {"Stock": ("stock", 0), "Tiles": ("tile", 120), "Bands": ("auto", 120), "Bands, least": ("auto", 14)}
    results = {
        name: python("-m", "benchmarks.deployed", "--detect", *case, cwd=folder, cap=12 * GIB).result
        for name, case in cases.items()
    }
    stock, bands, least = (results[name] for name in ("Stock", "Bands", "Bands, least"))
    rows = [
        [
            f"{name}, in {budget} bytes a pixel" if budget else name,
            f"{peak:.0f} bytes a pixel",
            f"{first:.1f} s of CPU, then {again:.1f} s; {'identical' if digest == stock[4] else 'another'} output",
        ]
        for name, (budget, peak, first, again, digest) in results.items()
    ]
    is_quick = bands[3] <= 2 * stock[3] and bands[2] - bands[3] <= 10
    return rows, max(least[:2]) <= 60 and bands[1] <= 120 and is_quick and bands[4] == least[4] == stock[4]


def main():
    part, *words = sys.argv[1:] or ["all"]
    if part == "--serve":
        return serve(int(words[0]))
    if part == "--detect":
        return detect(words[0], int(words[1]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        parts = {
            "service": lambda: service(folder, int(words[0]) if words else 300),
            "page": lambda: pages(folder, words),
            "detector": lambda: detector(folder),
        }
        results = [run() for run in (parts.values() if part == "all" else [parts[part]])]
    rows = [row for rows, _ in results for row in rows]
    return finish(["Case", "Resident size", "Result"], rows, all(met for _, met in results))


if __name__ == "__main__":
    main()
