"""What recording costs a 30 ms step, whether its memory stays flat over a million steps, and `report` on those."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import json
import tempfile
import time
from pathlib import Path

import paddle
import psutil

from benchmarks.common import best_times, finish
from paddle_memsafe import watch
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support.process import CLI, python

SAMPLES = ["dataset/coco/train2017/000000000139.jpg"] * 2


def overhead(folder):
    """The step's length, and the share that watching adds to it.

    Two whole runs differ by more than 1% from noise alone, so the cost is timed where it arises: the wall time inside
    `step`, with caches as cold as real work leaves them, plus all of the sampling thread's processor time, as if it
    had no core of its own.
    """
    matrix = paddle.randn([256, 256])
    repeats = round(0.030 / (best_times(lambda: [matrix @ matrix for _ in range(50)])[0] / 50))
    inside = working = 0.0
    with watch(log_dir=folder) as run:
        others = time.process_time() - time.thread_time()
        for _ in range(1000):
            start = time.perf_counter()
            run.step("train", SAMPLES, shape=(2, 3, 800, 1333))
            middle = time.perf_counter()
            for _ in range(repeats):
                matrix @ matrix
            inside, working = inside + middle - start, working + time.perf_counter() - middle
        others = time.process_time() - time.thread_time() - others
    return working / 1000, inside / 30, others / working


def million(folder):
    sizes, start = [], time.perf_counter()
    with watch(log_dir=folder) as run:
        for step in range(1_000_001):
            run.step("train", SAMPLES, shape=(2, 3, 800, 1333 - step % 500), epoch=step // 10_000)
            if step in (10_000, 1_000_000):
                sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0], (time.perf_counter() - start) / 1e6


def parse_lines(record):
    with record.open() as lines:
        return sum(len(json.loads(line)) for line in lines)


def main():
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        step, inside, sampling = overhead(short)
        added = inside + sampling
        growth, per_call = million(long)
        (record,) = Path(long).iterdir()
        parse, report = best_times(
            lambda: parse_lines(record), lambda: python(*CLI, "report", long, "--html", f"{short}/r.html"), rounds=3
        )
        rows = [
            (f"Added to a 30 ms step (here {step * 1e3:.0f} ms)", f"{added:.2%}", "1%"),
            ("...of which the sampling thread", f"{sampling:.2%}", ""),
            ("One call of step(), back to back", f"{per_call * 1e6:.0f} us", ""),
            ("Growth from step 10,000 to 1,000,000", format_bytes(growth), "2 MiB"),
            (f"report --html on {format_bytes(record.stat().st_size)}", f"{report:.1f} s", ""),
            ("...over a bare json.loads loop", f"{report / parse:.1f}x", "3x"),
        ]
    finish(["Measure", "Result", "At most"], rows, added <= 0.01 and growth <= 2 * MIB and report <= 3 * parse)


if __name__ == "__main__":
    main()
