"""The deployment page's service under gunicorn, with PaddleOCR 3.7 and trained mobile weights.

`limit`: four workers in one imitated container serve 200 mixed requests, and one is killed midway.
`time`: inputs that fit, with one worker and with four, beside stock.
"""

import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests

from benchmarks.common import finish
from paddle_memsafe.sizes import GIB, MIB, format_bytes
from tests.support.reports import as_json
from tests.support.service import blank_png, documented_app, png_of_text, serving, without_the_toolkit

WORKERS, LIMIT = 4, 2560 * MIB
MOST_TIME, ROUNDS = 1.05, 9


def small_pages(count):
    draw = random.Random(0)
    return [png_of_text((draw.randrange(120, 400), draw.randrange(560, 700)), seed=seed) for seed in range(count)]


def mixed_uploads():
    """The scans arrive close together, as when one user sends a folder."""
    scans = [png_of_text((2339, 1654), lines=8, seed=seed) for seed in range(4)] + [png_of_text((3508, 2480), lines=8)]
    uploads = small_pages(190) + [b"", b"not an image", scans[0][:2000], b"%PDF-1.4 broken"]
    random.Random(0).shuffle(uploads)
    uploads[20:20] = scans
    uploads.insert(60, blank_png(16000))
    return uploads


@contextmanager
def watching_memory(server, peaks):
    done = threading.Event()

    def watch():
        while not done.wait(0.005):
            peaks.append(server.memory)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield
        finally:
            done.set()


def answers_of(server, uploads, kill_at=None):
    """A status and a text for each upload, or None if it was lost. As many are sent at once as there are workers."""

    def ask(numbered):
        number, upload = numbered
        if number == kill_at:
            os.kill(max(server.workers, key=lambda pid: psutil.Process(pid).cpu_percent(0.05)), signal.SIGKILL)
        try:
            response = server.post(upload)
        except requests.RequestException:
            return None
        return response.status_code, response.text

    peaks = []
    with watching_memory(server, peaks), ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(ask, enumerate(uploads))), max(peaks)


def under_a_limit(folder):
    uploads, app = mixed_uploads(), documented_app().replace("wait=30", "wait=300")
    with serving(folder / "ours", app, WORKERS, LIMIT) as server:
        idle = server.memory
        ours, our_peak = answers_of(server, uploads, kill_at=100)
        kills = [each for each in as_json("report", folder / "ours/memsafe")["findings"] if "killed" in each["code"]]
    with serving(folder / "stock", without_the_toolkit(app), WORKERS, LIMIT) as server:
        stock, stock_peak = answers_of(server, uploads)
    for number, (mine, theirs) in enumerate(zip(ours, stock)):
        if mine != theirs:
            print(f"Request {number}: {mine}\n  stock: {theirs}")
    outcomes = Counter(
        "lost" if not mine else "stock's" if mine == theirs else "refused" if mine[0] in (413, 503) else "DIFFERENT"
        for mine, theirs in zip(ours, stock)
    )
    rows = [
        [
            f"Limit {format_bytes(LIMIT)}, idle {format_bytes(idle)}",
            f"peak {format_bytes(stock_peak)}",
            f"peak {format_bytes(our_peak)}",
        ],
        ["Answers", json.dumps(Counter(answer and answer[0] for answer in stock)), json.dumps(outcomes)],
        ["Kills in the report", "", len(kills)],
    ]
    is_right = not outcomes["DIFFERENT"] and outcomes["lost"] < WORKERS and len(kills) == 1
    return rows, is_right and our_peak <= LIMIT < stock_peak


def times(folder):
    """The two services take turns, round by round. The first rounds, in which models are measured, are left out."""
    rows, met, app = [], True, documented_app()
    for workers in (1, WORKERS):
        uploads = small_pages(2 * workers)

        def seconds(server, uploads=uploads, workers=workers):
            began = time.perf_counter()
            with ThreadPoolExecutor(workers) as pool:
                assert all(response.ok for response in pool.map(server.post, uploads))
            return time.perf_counter() - began

        with (
            serving(folder / f"stock{workers}", without_the_toolkit(app), workers, 8 * GIB) as stock,
            serving(folder / f"ours{workers}", app, workers, 8 * GIB) as ours,
        ):
            pairs = [(seconds(stock), seconds(ours)) for _ in range(ROUNDS + 2)][2:]
        ratio = statistics.median(mine / theirs for theirs, mine in pairs)
        each = statistics.median(theirs for theirs, _ in pairs) / len(uploads)
        rows.append([f"Time, {workers} at once", f"{each:.3f} s a request", f"{ratio:.3f} times that"])
        print(rows[-1], flush=True)
        met &= ratio <= MOST_TIME
    return rows, met


def main():
    parts = {"limit": under_a_limit, "time": times}
    with tempfile.TemporaryDirectory() as scratch:
        results = [parts[name](Path(scratch)) for name in sys.argv[1:] or parts]
    finish(["", "Stock", "Protected"], [row for rows, _ in results for row in rows], all(met for _, met in results))


if __name__ == "__main__":
    main()
