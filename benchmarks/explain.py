"""`explain` on a 1 GB log, with and without line breaks, against reading its lines; and how fast `--help` answers."""

import tempfile
from pathlib import Path

from benchmarks.common import best_times, finish
from paddle_memsafe.sizes import MIB, format_bytes
from tests.support.logs import BY_CAUSE, ppdet_steps
from tests.support.process import CLI, python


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
    helps, bare = best_times(lambda: python(*CLI, "--help"), lambda: python("-c", "pass"))
    rows = [
        (f"1 GB, {name}", f"{s:.1f} s, {s / read:.1f}x a loop over its lines", format_bytes(peak))
        for name, (s, peak) in results.items()
    ]
    rows.append(("--help", f"{helps:.2f} s, {helps / bare:.1f}x an empty Python", ""))
    finish(["Case", "Time", "Peak RSS"], rows, helps < 0.5 and all(peak <= 200 * MIB for _, peak in results.values()))


if __name__ == "__main__":
    main()
