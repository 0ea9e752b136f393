"""Stock and protected evaluation side by side, under a memory cap, with the real trainers on generated data."""

import shutil
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from paddle_memsafe.sizes import GIB, format_bytes
from tests.support import det_project, ocr_project
from tests.support.process import CLI, python
from tests.support.shapes import write_shapes

CAP = 3 * GIB
console = Console(highlight=False)


def compare(title, metric, runs):
    """Print a table of `(images, mode, must fail, run)` rows. Returns whether each ended as it should."""
    table = Table("Images", "Code", "Outcome", "Peak RSS", "Time", metric, title=title)
    as_expected = True
    for images, mode, must_fail, start in runs:
        console.print(f"Evaluating {images}, {mode} ...")
        run = start()
        if run.status == 0:
            figures = [f"{run.result['seconds']:.1f} s", f"{run.result[metric]:.4f}"]
            table.add_row(images, mode, "finished", format_bytes(run.peak_rss), *figures)
        elif "MemoryError" in run.err + run.out:
            table.add_row(images, mode, "MemoryError", "hit the cap", "-", "-")
        else:
            sys.exit(run.err)
        as_expected &= must_fail == (run.status != 0)
    console.print(table)
    return as_expected


def detection(folder):
    console.print("Training a small Mask R-CNN with stock PaddleDetection (about a minute) ...")
    det_project.train_project(folder, epochs=3)

    def row(size, paste):
        val = write_shapes(folder / str(size[0]), [size] * 10, seed=1)
        job = det_project.write_config(folder, folder / "job", val, **det_project.HUNDRED_DETECTIONS)
        return det_project.run_tool(job, "eval", protected=paste != "stock", settings=[f"paste={paste}"], cap=CAP)

    cases = [((192, 288), paste) for paste in ("stock", "rle", "chunk", "cap")]
    cases += [(det_project.PHOTO, paste) for paste in ("stock", "rle", "cap")]
    runs = [
        (f"{size[1]}x{size[0]}", paste, (size, paste) == cases[4], lambda size=size, paste=paste: row(size, paste))
        for size, paste in cases
    ]
    return compare(f"Mask R-CNN, 10 images, 100 detections each, {format_bytes(CAP)} cap", "mask_ap", runs)


def ocr(folder):
    def row(size, oversize):
        ocr_project.write_config(folder, [size])
        settings = [f"oversize={oversize}"]
        return ocr_project.run_tool(folder, "eval", protected=oversize != "stock", settings=settings, cap=CAP)

    console.print("Asking dry-run whether a training that validates on a phone photo would fit with no guard ...")
    ocr_project.write_config(folder, [ocr_project.PHONE_PHOTO])
    words = ["--set", "oversize=off", ocr_project.TOOL.name, "train", "-c", "job.yml"]
    shutil.copy(ocr_project.TOOL, folder)
    console.print(python(*CLI, "dry-run", *words, cwd=folder, cap=CAP).out, markup=False)
    runs = [
        (f"{size[1]}x{size[0]}", mode, mode == "stock", lambda size=size, mode=mode: row(size, mode))
        for size in [ocr_project.PHONE_PHOTO]
        for mode in ("stock", "auto", "cap")
    ]
    return compare(f"PaddleOCR's tools/eval.py, a small text detector, {format_bytes(CAP)} cap", "hmean", runs)


def main():
    if sys.platform != "linux":
        sys.exit("The demo caps memory with RLIMIT_DATA, which only Linux enforces.")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if detection(Path(folder, "det")) & ocr(Path(folder, "ocr")) else "A run did not end as expected.")


if __name__ == "__main__":
    main()
