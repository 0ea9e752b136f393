"""The whole `scan` command against a bare Pillow loop, its scaling, and its memory on labels of SynthText's size."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.common import best_times, finish
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support.images import encoded
from tests.support.ocr_project import label, rectangle
from tests.support.process import CLI, python

PILLOW = """
import os, sys
from PIL import Image
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        with Image.open(os.path.join(folder, name)) as image:
            image.size, image.getexif().get(0x0112)
"""


def photos(folder, count):
    """Hard links to 12 MP photos, so the page cache is warm for both sides."""
    photo = encoded((3024, 4032), orientation=6, quality=20)
    for index in range(count):
        path = folder / str(index // 10_000) / f"{index}.jpg"
        if index % 10_000:
            os.link(path.with_name(f"{index // 10_000 * 10_000}.jpg"), path)
        else:
            path.parent.mkdir(parents=True)
            path.write_bytes(photo)
    return folder


def scan(*args):
    run = python(*CLI, "scan", "--images", *args)
    assert run.status in (0, 1), run.err
    return run


def main():
    with tempfile.TemporaryDirectory() as scratch:
        few, many = photos(Path(scratch, "few"), 30_000), photos(Path(scratch, "many"), 300_000)
        ours, failing, pillow, tenfold = best_times(
            lambda: scan(few, "--budget", "1TiB"),
            lambda: scan(few, "--budget", "1GiB"),
            lambda: python("-c", PILLOW, few),
            lambda: scan(many, "--budget", "1TiB"),
            rounds=3,
        )
        boxes = json.dumps(label(rectangle(9 * n + 0.5, 20.25, 9 * n + 80, 50) for n in range(9)))
        peaks = []
        for ending in ("jpg", "missing"):
            with open(labels := Path(scratch, "labels.txt"), "w") as file:
                file.writelines(f"{n % 300_000 // 10_000}/{n % 300_000}.{ending}\t{boxes}\n" for n in range(850_000))
            peaks.append(scan(many, "--labels", labels, "--budget", "1TiB", "--json", os.devnull).peak_rss)
    rows = [
        ("30,000 photos, over Pillow", f"{ours:.2f} s / {pillow:.2f} s = {ours / pillow:.2f}", "1"),
        ("...with two findings for every photo", f"{failing / pillow:.2f}", "1"),
        ("300,000 photos, over 30,000", f"{tenfold / ours:.1f}", "11"),
        ("850,000 label lines, peak RSS", format_bytes(peaks[0]), "500 MiB"),
        ("...with every image missing", format_bytes(peaks[1]), "500 MiB"),
    ]
    met = max(ours, failing) <= pillow and tenfold <= 11 * ours and max(peaks) <= 500 * MIB
    finish(["Measure", "Result", "At most"], rows, met)


if __name__ == "__main__":
    main()
