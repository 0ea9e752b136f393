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


def page(folder):
    sparse_text_page(PAGE, lines=40).save(folder / "page.png")
    rows, met = [], True
    for api, options in ((2, {"det_limit_side_len": 4000}), (3, {})):
        code = f"import deployed, json; print('RESULT', json.dumps([t for t, _ in deployed.reader({api}, **{options})('page.png')]))"
        (folder / "read.py").write_text(code)
        uncapped, stock = (python("read.py", cwd=folder, cap=cap) for cap in (12 * GIB, 3 * GIB))
        ours = python(*CLI, "run", "read.py", cwd=folder, cap=3 * GIB)
        is_same = sorted(ours.result) == sorted(uncapped.result)
        rows.append([f"{api}.x, 12 MP, uncapped", format_bytes(uncapped.peak_rss), f"{len(uncapped.result)} lines"])
        rows.append([f"{api}.x, 3 GiB cap, stock", "fails" if stock.status else "fits", ""])
        rows.append(
            [f"{api}.x, 3 GiB cap, protected", format_bytes(ours.peak_rss), "the same" if is_same else "DIFFERENT"]
        )
        met &= is_same and stock.status != 0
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
