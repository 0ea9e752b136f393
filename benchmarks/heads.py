"""Each mask head, 100 instances, 1216x800 input: on a 4288x2848 photo, against stock per pixel. Then `predict`'s growth.

Heads that the wheel lacks are measured if PADDLEDETECTION names a checkout.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.common import finish
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support import det_project
from tests.support.process import SUPPORT, python
from tests.support.shapes import write_shapes

CHECKOUT = os.environ.get("PADDLEDETECTION", "")
STOCK_SIZE = (890, 1340)  # where stock fits: a tenth of the photo's pixels


def head(folder, name):
    def measure(size, mode):
        env = {"PADDLEDETECTION_PATH": CHECKOUT, "FULL_INPUT": "1"}
        return json.loads(
            Path(python(SUPPORT / "heads.py", name, *size, mode, cwd=folder, env=env).result).read_text()
        )[mode]

    ours, stock = measure(det_project.PHOTO, "rle"), measure(STOCK_SIZE, "stock")
    rates = [run["seconds"] / (run["shape"][0] * run["shape"][1] * run["shape"][2]) * 1e9 for run in (ours, stock)]
    row = [name, format_bytes(ours["added"]), f"{ours['seconds']:.2f} s, {rates[0]:.2f} ns"]
    row += [format_bytes(stock["added"]), f"{stock['seconds']:.1f} s, {rates[1]:.0f} ns"]
    return row, ours["added"] <= 256 * MIB and rates[0] <= rates[1]


def predict(folder):
    det_project.train_project(folder)
    peaks = []
    for count in (20, 200):
        val = write_shapes(folder / str(count), [det_project.PHOTO] * 4)
        for index in range(4, count):
            shutil.copy(val / f"img/{index % 4}.jpg", val / f"img/{index}.jpg")
        job = det_project.write_config(folder, folder / "job", val, **det_project.HUNDRED_DETECTIONS)
        run = det_project.run_tool(job, "test")
        assert run.status == 0, run.err
        peaks.append((run.peak_rss, (job / "out/mask.json").stat().st_size))
    rows = [
        (f"predict, {n} photos", f"{format_bytes(peak)} peak", f"{format_bytes(rles)} of RLEs")
        for n, (peak, rles) in zip((20, 200), peaks)
    ]
    return rows, peaks[1][0] - peaks[1][1] <= 1.1 * (peaks[0][0] - peaks[0][1])


def main():
    names = ["cascade", "queryinst", "solov2", *(["mask-rtdetr", "ppyoloe"] if CHECKOUT else [])]
    with tempfile.TemporaryDirectory() as folder:
        rows, met = zip(*(head(folder, name) for name in names))
        more, flat = predict(Path(folder))
    header = ["Head", "Adds, 4288x2848", "Time; per instance and pixel", "Stock adds, 1340x890", "Stock's time"]
    finish(header, [*rows, *more], all(met) and flat)


if __name__ == "__main__":
    main()
