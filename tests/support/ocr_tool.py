"""`ocr_tool.py train|eval|infer_det ARG...` runs that stock script of PaddleOCR's wheel. Knows nothing of the toolkit."""

import json
import multiprocessing
import os
import sys
import time

import ocr_parts


def main():
    multiprocessing.set_start_method(os.environ.get("START_METHOD", "fork"), force=True)
    script = ocr_parts.WHEEL / "tools" / f"{sys.argv.pop(1)}.py"
    result, get_metric = {}, ocr_parts.Hmean.get_metric

    def kept(self):
        result.update(metric := get_metric(self))
        return metric

    ocr_parts.Hmean.get_metric = kept
    import tools.program  # noqa: F401  (so that the time below leaves out imports)

    start = time.perf_counter()
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__", "__file__": str(script)})
    print("RESULT", json.dumps({**result, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
