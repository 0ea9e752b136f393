"""What recording costs a 30 ms step, whether its memory stays flat over a million steps, and `report` on those."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import json
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import paddle
import psutil

from benchmarks.common import best_times, finish
from paddle_memsafe import watch
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support.process import CLI, python

SAMPLES = ["dataset/coco/train2017/000000000139.jpg"] * 2


def overhead(folder):
    """Watched and bare stretches alternate. The median of their ratios resists the machine's own noise."""
    matrix = paddle.randn([256, 256])
    repeats = round(0.030 / (best_times(lambda: [matrix @ matrix for _ in range(50)])[0] / 50))

    def stretch(watched):
        with watch(log_dir=folder) if watched else nullcontext() as run:
            start = time.perf_counter()
            for _ in range(34):  # a second, so that every probe has its turn
                if run:
                    run.step("train", SAMPLES, shape=(2, 3, 800, 1333))
                for _ in range(repeats):
                    matrix @ matrix
            return (time.perf_counter() - start) / 34

    pairs = [(stretch(False), stretch(True)) if i % 2 else (stretch(True), stretch(False))[::-1] for i in range(60)]
    return statistics.median(bare for bare, _ in pairs), statistics.median(on / bare for bare, on in pairs) - 1


def cpu_share(folder):
    """All the processor time that watching takes, in both threads, beside a step that only waits."""

    def cost(run):
        start = time.process_time()
        for _ in range(300):
            if run:
                run.step("train", SAMPLES, shape=(2, 3, 800, 1333))
            time.sleep(0.030)
        return (time.process_time() - start) / 300

    with watch(log_dir=folder) as run:
        watched = cost(run)
    return (watched - cost(None)) / 0.030


def million(folder):
    sizes, start = [], time.perf_counter()
    with watch(log_dir=folder) as run:
        for step in range(1_000_001):
            run.step("train", SAMPLES, shape=(2, 3, 800, 1333 - step % 500), epoch=step // 10_000)
            if step in (10_000, 1_000_000):
                sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0], (time.perf_counter() - start) / 1e6


def main():
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        (step, added), share = overhead(short), cpu_share(short)
        growth, per_call = million(long)
        (record,) = Path(long).iterdir()
        with record.open() as lines:
            (parse,) = best_times(lambda: sum(len(json.loads(line)) for line in lines), rounds=1)
        (report,) = best_times(lambda: python(*CLI, "report", long, "--html", f"{short}/r.html"), rounds=1)
        rows = [
            (f"Wall time added to a {step * 1e3:.0f} ms step", f"{added:+.2%}", "1%"),
            ("Processor time of both threads, per 30 ms", f"{share:.2%}", ""),
            ("One call of step(), back to back", f"{per_call * 1e6:.0f} us", ""),
            ("Growth from step 10,000 to 1,000,000", format_bytes(growth), "2 MiB"),
            (f"report --html on {format_bytes(record.stat().st_size)}", f"{report:.1f} s", ""),
            ("...over a bare json.loads loop", f"{report / parse:.1f}x", "3x"),
        ]
    finish(["Measure", "Result", "At most"], rows, added <= 0.01 and growth <= 2 * MIB and report <= 3 * parse)


if __name__ == "__main__":
    main()
