"""Deployed PaddleOCR with released weights: a service's memory between calls, and a 12 MP page under a cap.

`service [CALLS]` or `page` runs only that part. The two services run at the same time, so that noise hits both alike.
"""

import hashlib
import json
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


def read_page(folder, api, name, protected=False, cap=12 * GIB):
    options = {"det_limit_side_len": 4000} if api == 2 else {}
    code = f"import deployed, json; print('RESULT', json.dumps(deployed.reader({api}, **{options})({name!r})))"
    (folder / "read.py").write_text(code)
    return python(*([*CLI, "run"] if protected else []), "read.py", cwd=folder, cap=cap)


def agreement(lines, reference):
    """How many lines have their box within 8 px of the reference's, and how many of those have its text as well."""
    texts = [
        (text, expected)
        for expected, expected_box in reference
        for text, box in lines
        if np.abs(np.subtract(box, expected_box)).max() <= 8
    ]
    return len(texts), sum(text == expected for text, expected in texts)


def page(folder):
    """Tiles move a box by a few pixels, which can change what is read. The peer is stock, on the page moved by 1 px."""
    image = sparse_text_page(PAGE, lines=40)
    image.save(folder / "page.png")
    Image.fromarray(np.roll(image, (1, 1), (0, 1))).save(folder / "moved.png")
    rows, met = [], True
    for api in (2, 3):
        uncapped, moved = (read_page(folder, api, name) for name in ("page.png", "moved.png"))
        stock, ours = (read_page(folder, api, "page.png", protected, 3 * GIB) for protected in (False, True))
        rows.append([f"{api}.x, uncapped", format_bytes(uncapped.peak_rss), f"{len(uncapped.result)} lines"])
        rows.append([f"{api}.x, 3 GiB cap, stock", "fails" if stock.status else "fits", ""])
        for name, run in {"uncapped, moved by 1 px": moved, "3 GiB cap, protected": ours}.items():
            found, identical = agreement(run.result, uncapped.result)
            rows.append([f"{api}.x, {name}", format_bytes(run.peak_rss), f"{found} found, {identical} identical"])
        met &= stock.status != 0 and found == len(ours.result) == len(uncapped.result)
        met &= identical >= agreement(moved.result, uncapped.result)[1]
    return rows, met


def main():
    words = sys.argv[1:]
    if words[:1] == ["--serve"]:
        return serve(int(words[1]))
    with tempfile.TemporaryDirectory() as scratch:
        parts = [] if words[:1] == ["page"] else [service(Path(scratch), int(words[1]) if words[1:] else 300)]
        parts += [] if words[:1] == ["service"] else [page(Path(scratch))]
    return finish(
        ["Case", "Resident size", "Result"], [row for rows, _ in parts for row in rows], all(m for _, m in parts)
    )


if __name__ == "__main__":
    main()
