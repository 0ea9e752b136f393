"""How often the leak verdict is right on loops of random rates and lengths, each in a new Python with Paddle imported.

`python -m benchmarks.leak_verdicts [FIRST_SEED [SEEDS]]`. An even seed allocates NumPy arrays, an odd one Paddle tensors.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import sys

from benchmarks.common import finish
from tests.support.drawn_loops import HEALTHY, LEAKING
from tests.support.loops import in_a_fresh_python


def is_right(loop, run):
    """A leak must end in a warning that names its holder, and never be said to have stopped. No other loop gets one."""
    if loop in HEALTHY:
        return "warning" not in run["severities"]
    return ["warning", "kept[...]"] in run["last"] and "kept[...]" not in run["taken_back"]


def main(first_seed=0, count=4):
    rows = []
    for loop in [*LEAKING, *HEALTHY]:
        seeds = range(first_seed, first_seed + count)
        wrong = [seed for seed in seeds if not is_right(loop, in_a_fresh_python(loop, seed))]
        rows.append([loop.__name__, f"{count - len(wrong)} of {count}", wrong or ""])
    finish(["Loop", "Judged rightly", "Seeds that were not"], rows, not any(row[2] for row in rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
