"""PaddleOCR's stock eval loop: native, tiled and capped with trained weights. Then its border maps.

Run it on Paddle 2.6, which loads the trained weights.
"""

import tempfile
from pathlib import Path

import numpy as np

import paddle_memsafe
from benchmarks.common import best_times, finish, traced_peak
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support import ocr_parts  # noqa: F401
from tests.support.ocr_project import rectangle, run_tool, text_page, write_config, write_pages


def trained(folder):
    write_config(folder, write_pages(folder / "pages", [(2048, 2048)] * 30, text_page), net={"name": "TrainedMobile"})
    runs = {
        mode: run_tool(folder, "eval", settings=["budget=400MiB", f"oversize={mode}"])
        for mode in ("off", "tile", "cap")
    }
    native, tiled = runs["off"].result, runs["tile"].result
    rows = [
        (
            f"v4 mobile, 30 pages, oversize={mode}",
            f"{run.result['hmean']:.4f}",
            f"{run.result['seconds']:.0f} s",
            format_bytes(run.peak_rss),
        )
        for mode, run in runs.items()
    ]
    met = "30 tiled" in runs["tile"].out and abs(tiled["hmean"] - native["hmean"]) <= 0.01
    return rows, met and tiled["seconds"] <= 1.5 * native["seconds"]


def borders():
    from ppocr.data.imaug import MakeBorderMap

    def make(polygons):
        return MakeBorderMap()(
            {"image": np.zeros((640, 640)), "polys": polygons, "ignore_tags": [False] * len(polygons)}
        )

    def timed(polygons, targets):
        paddle_memsafe.enable(targets=targets)
        make(polygons)

    rng, rows, met = np.random.default_rng(0), [], True
    for name, (width, height) in {"words": (40, 12), "lines": (300, 30)}.items():
        boxes = np.float32([rectangle(x, y, x + width, y + height) for x, y in rng.uniform(0, 330, (30, 2))])
        stock, ours = best_times(*(lambda t=targets, b=boxes: timed(b, t) for targets in ("off", "bounded")), rounds=30)
        rows.append((f"Border map, 30 {name}, over stock", "", f"{ours / stock:.2f}x of {stock * 1e3:.0f} ms", ""))
        met &= ours <= stock
    peak = traced_peak(lambda: make(np.float32([[[10, 10], [30000, 20], [30000, 30000], [10, 90]]])))
    return [*rows, ("Border map, a vertex at 30,000 px", "", "", format_bytes(peak))], met and peak <= 64 * MIB


def main():
    with tempfile.TemporaryDirectory() as folder:
        parts = [borders(), trained(Path(folder))]
    finish(["Case", "hmean", "Time", "Peak"], [row for rows, _ in parts for row in rows], all(met for _, met in parts))


if __name__ == "__main__":
    main()
