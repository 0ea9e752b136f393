"""Three failures, each with stock code and then protected: the real trainers, on generated data, short of memory."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from paddle_memsafe.sizes import GIB, MIB, format_bytes
from tests.support import det_project, ocr_project, simcard
from tests.support.process import CLI, Finished, python
from tests.support.shapes import write_shapes

CAP = 3 * GIB
SMALL_CARD, LARGE_CARD = 60 * MIB, GIB
console = Console(highlight=False, markup=False)


@dataclass
class Case:
    name: str
    run: Callable[..., Finished]
    stock_fails: bool


def compare(title, result, cases):
    """Run each case as stock and protected, and print a table. Returns the results of the runs that finished."""
    table, results = Table("Case", "Code", "Outcome", "Peak RSS", "Time", result, title=title), []
    for case in cases:
        for code in ("stock", "protected"):
            console.print(f"Running {case.name}, {code} ...")
            run = case.run(protected=code == "protected")
            if case.stock_fails and code == "stock":
                if "MemoryError" not in run.err + run.out:
                    sys.exit(f"Stock should have run out of memory here.\n{run.err}")
                table.add_row(case.name, code, "MemoryError", "-", "-", "-")
                continue
            if run.status:
                sys.exit(run.err)
            value = run.result[result]
            shown = value[:12] if isinstance(value, str) else f"{value:.4f}"
            seconds = f"{run.result['seconds']:.1f} s"
            table.add_row(case.name, code, "finished", format_bytes(run.peak_rss), seconds, shown)
            results.append(value)
    console.print(table)
    return results


def confirm_same(what, values):
    if len(set(values)) > 1:
        sys.exit(f"{what} should be the same in these runs: {values}")
    console.print(f"{what} are the same as stock's.")


def masks(project):
    console.rule("1. Mask evaluation on a 12 MP photo")

    def case(height, width, stock_fails):
        val = write_shapes(project / f"val{width}", [(height, width)] * 10, seed=1)
        job = det_project.write_config(project, project / f"job{width}", val, **det_project.HUNDRED_DETECTIONS)
        return Case(f"{width}x{height}", partial(det_project.run_tool, job, "eval", cap=CAP), stock_fails)

    title = f"Mask R-CNN, 10 images, 100 detections each, {format_bytes(CAP)} cap"
    stock, protected, _ = compare(title, "mask_ap", [case(192, 288, False), case(*det_project.PHOTO, True)])
    confirm_same("Where stock fits, the scores", [stock, protected])


def large_page(folder):
    console.rule("2. A page that is too large for the network")
    height, width = ocr_project.PHONE_PHOTO
    ocr_project.write_config(folder, [(height, width)])
    shutil.copy(ocr_project.TOOL, folder)
    console.print("Asking dry-run whether a training that validates on this page would fit with no guard ...")
    words = ["--set", "oversize=off", ocr_project.TOOL.name, "train", "-c", "job.yml"]
    console.print(python(*CLI, "dry-run", *words, cwd=folder, cap=CAP).out, soft_wrap=True)
    case = Case(f"{width}x{height}", partial(ocr_project.run_tool, folder, "eval", cap=CAP), stock_fails=True)
    compare(f"PaddleOCR's tools/eval.py, a small text detector, {format_bytes(CAP)} cap", "hmean", [case])


def large_batch(project):
    console.rule("3. A batch that does not fit on the card")
    changes = {"TrainDataset": {"sample_num": 24}, "TrainReader": {"batch_size": 12}, "epoch": 1, "use_gpu": True}
    job = det_project.write_config(project, project / "batch", **changes)

    def case(card, stock_fails):
        return Case(f"{format_bytes(card)} card", partial(det_project.run_tool, job, "train", card=card), stock_fails)

    title = "Mask R-CNN, a batch of 12, on a simulated card"
    confirm_same("The weights", compare(title, "weights", [case(LARGE_CARD, False), case(SMALL_CARD, True)]))


def main():
    if not simcard.can_run():
        sys.exit("The demo needs Linux, which enforces its memory cap, and Paddle 3.3, for the simulated card.")
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder, "det")
        console.print("Training a small Mask R-CNN with stock PaddleDetection (about a minute) ...")
        det_project.train_project(project)
        masks(project)
        large_page(Path(folder, "ocr"))
        large_batch(project)


if __name__ == "__main__":
    main()
