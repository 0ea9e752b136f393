"""Whether deployed PaddleOCR reads a folder of images exactly as stock does, from one thread and from four.

    python -m benchmarks.same_results FOLDER [--paddleocr-3 DIR]

The reference is stock from one thread. Boxes, text, scores and angles must be equal to the last bit. Text-line
orientation is on. PaddleOCR 3 needs a folder of its own:

    pip install --target DIR aiohttp
    pip install --target DIR --no-deps paddleocr==3.7.0
"""

import argparse
import functools
import gc
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common import finish
from paddle_memsafe.sizes import GIB
from tests.support.process import ENVIRONMENT, python

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
CASES = {
    "2.10": (2, {}),
    "2.10-min": (2, {"det_limit_type": "min", "det_limit_side_len": 736}),  # which enlarges strips
    "3": (3, {}),
}
FIELDS = ("dt_polys", "textline_orientation_angles", "rec_polys", "rec_texts", "rec_scores")


def images_in(folder):
    return sorted(path for path in Path(folder).absolute().rglob("*") if path.suffix.lower() in SUFFIXES)


def make_reader(case):
    """A function from a path to a list with all that was found, one entry for each text line."""
    from tests.support import deployed

    api, options = CASES[case]
    if api == 2:
        ocr = deployed.paddleocr_2(use_angle_cls=True, **options)
        return lambda path: ocr.ocr(str(path), cls=True)[0] or []
    ocr = deployed.paddleocr_3(**options)

    def read(path):
        (result,) = ocr.predict(str(path))
        return list(zip(*(np.asarray(result[field]).tolist() for field in FIELDS), strict=True))

    return read


def read_with_new_models(case, path):
    """Stock keeps its tensors for ten input shapes, which for enlarged strips is more than 8 GiB."""
    gc.collect()
    return make_reader(case)(path)


def read_folder(folder, case, threads):
    """In a child. With 0 threads it is stock that reads, from the main thread."""
    if threads:
        import paddle_memsafe

        paddle_memsafe.enable()
    read, began = make_reader(case), time.process_time()
    if not threads and case == "2.10-min":
        read = functools.partial(read_with_new_models, case)
    with ThreadPoolExecutor(threads or 1) as pool:
        results = list((pool.map if threads > 1 else map)(read, images_in(folder)))
    print("RESULT", json.dumps([results, time.process_time() - began]))


def compare(case, options, scratch):
    paths = [str(options.paddleocr_3.absolute())] if CASES[case][0] == 3 else []
    environment = {"PYTHONPATH": os.pathsep.join([*paths, ENVIRONMENT["PYTHONPATH"]])}
    names, rows, is_met, reference = [path.name for path in images_in(options.folder)], [], True, None
    for threads, label in {0: "stock", 1: "enable(), 1 thread", 4: "enable(), 4 threads"}.items():
        words = ["-m", "benchmarks.same_results", "--read", options.folder.absolute(), case, threads]
        run = python(*words, cwd=scratch, env=environment, cap=int(options.cap * GIB), timeout=7200)
        results, seconds = run.result
        reference = reference or results
        different = [name for name, ours, stock in zip(names, results, reference) if ours != stock]
        same = f"{len(names) - len(different)} of {len(names)}" if threads else ""
        rows.append([case, label, sum(map(len, results)), same, f"{seconds:.0f} s", " ".join(different)])
        print(*rows[-1], *run.said, sep="; ", file=sys.stderr)
        is_met &= any(results) and not different
    return rows, is_met


def main():
    if sys.argv[1:2] == ["--read"]:
        return read_folder(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--paddleocr-3", type=Path, metavar="DIR", help="without it, PaddleOCR 3 is not compared")
    parser.add_argument("--case", action="append", choices=CASES, help="run only this case; may be repeated")
    parser.add_argument("--cap", type=float, default=0, metavar="GIB", help="RLIMIT_DATA for every run, stock's too")
    options = parser.parse_args()
    if not images_in(options.folder):
        parser.error(f"{options.folder} holds no image")
    cases = options.case or [case for case in CASES if case != "3" or options.paddleocr_3]
    if "3" in cases and not options.paddleocr_3:
        parser.error("case 3 needs --paddleocr-3")
    with tempfile.TemporaryDirectory() as scratch:
        parts = [compare(case, options, scratch) for case in cases]
    header = ["PaddleOCR", "Run", "Lines", "Identical images", "CPU time", "Different"]
    return finish(header, [row for rows, _ in parts for row in rows], all(is_met for _, is_met in parts))


if __name__ == "__main__":
    main()
