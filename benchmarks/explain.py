"""`explain` on a 1 GB log, with and without line breaks, against reading its lines; on repetitive lines; and `--help`."""

import tempfile
from pathlib import Path

from benchmarks.common import best_times, finish
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support.logs import BY_CAUSE, ppdet_steps
from tests.support.process import CLI, python

REPEATED = ["python a.py ", "MemoryError ", "Cannot allocate ", "infer_kie", "Epoch: [1] [1/2] "]


def repetitive(log, word):
    log.write_text(word * (10**7 // len(word)) + " Killed")
    return best_times(lambda: python(*CLI, "explain", log), rounds=1)[0]


def explain(log, ending):
    filler = ppdet_steps(200_000).replace("\n", ending).encode()
    with log.open("wb") as file:
        file.writelines([filler] * (10**9 // len(filler) + 1) + [BY_CAUSE["mask-paste"].replace("\n", ending).encode()])
    runs = []
    (seconds,) = best_times(lambda: runs.append(python(*CLI, "explain", log)), rounds=1)
    assert "Cause: mask-paste" in runs[0].out
    return seconds, runs[0].peak_rss


def main():
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "train.log")
        results = {"no line breaks": explain(log, " "), "lines": explain(log, "\n")}
        (read,) = best_times(
            lambda: python("-c", "import sys\nfor line in open(sys.argv[1]): 'memory' in line", log), rounds=1
        )
        slowest, word = max((repetitive(log, word), word) for word in REPEATED)
    helps, bare = best_times(lambda: python(*CLI, "--help"), lambda: python("-c", "pass"))
    rows = [
        (f"1 GB, {name}", f"{s:.1f} s, {s / read:.1f}x a loop over its lines", format_bytes(peak))
        for name, (s, peak) in results.items()
    ]
    rows.append((f"One 10 MB line, the slowest of {len(REPEATED)}", f"{slowest:.1f} s, repeating {word!r}", ""))
    rows.append(("--help", f"{helps:.2f} s, {helps / bare:.1f}x an empty Python", ""))
    streams = all(peak <= 200 * MIB for _, peak in results.values())
    finish(["Case", "Time", "Peak RSS"], rows, helps < 0.5 and slowest < 10 and streams)


if __name__ == "__main__":
    main()
