"""Large uploads in PaddleOCR 2.10: a 16000x16000 PNG, and a PDF of 800 pages against one of 10.

Each call runs in a fork of its own, and its figure is how far the resident memory rose. The pages are blank A5, and only
the detector runs, on an input of 64 pixels. Needs Linux and PyMuPDF. `--stock` adds stock's 800 pages, which take over 2 GiB.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import paddle_memsafe
from benchmarks.common import best_times, finish
from paddle_memsafe.input_costs import PADDLEOCR_2
from paddle_memsafe.integrations.shared.deployed.uploads import admit, page_of
from paddle_memsafe.runtime.service import service
from paddle_memsafe.sizes import MIB
from tests.support import deployed
from tests.support.uploads import blank_pdf, blank_png

A5 = 420, 595


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(ocr, upload, is_protected):
    """The rise in MiB, the seconds, and the number of pages or the error."""

    def call():
        if is_protected:
            paddle_memsafe.enable(budget="300MiB")
        ocr.ocr("warm.pdf", rec=False, cls=False)
        Path("/proc/self/clear_refs").write_text("5")  # restarts this process's own peak
        before, began = status("VmRSS"), time.perf_counter()
        try:
            outcome = f"{len(ocr.ocr(upload, rec=False, cls=False))} pages"
        except MemoryError as error:
            outcome = type(error).__name__
        return round((status("VmHWM") - before) / MIB, 1), round(time.perf_counter() - began, 3), outcome

    return deployed.in_a_fork(call)


def admission_seconds():
    paddle_memsafe.enable()

    def call():
        with service().call():
            admit("page.png", page_of("page.png"), PADDLEOCR_2)

    return best_times(call, rounds=50)[0]


def main():
    ocr = deployed.paddleocr_2(det_limit_side_len=64)
    Path("huge.png").write_bytes(blank_png(16000, 16000))
    Path("page.png").write_bytes(blank_png(1600, 1200))
    blank_pdf("warm.pdf", [(32, 32)])
    short, long = (blank_pdf(f"{count}.pdf", [A5] * count) for count in (10, 800))
    found = {upload: measure(ocr, upload, True) for upload in ("huge.png", short, long)}
    rows = [(upload, "protected", *figures) for upload, figures in found.items()]
    for upload in (short, long) if "--stock" in sys.argv else (short,):
        rows.append((upload, "stock", *measure(ocr, upload, False)))
    rows.append(("page.png", "admission alone", "", round(admission_seconds(), 5), ""))
    rise, seconds, outcome = found["huge.png"]
    is_refused = outcome == "BudgetError" and rise < 50 and seconds < 1
    is_flat = found[long][2] == "800 pages" and found[long][0] <= 1.2 * found[short][0]
    finish(["Upload", "Run", "Rise, MiB", "Seconds", "Outcome"], rows, is_refused and is_flat)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
