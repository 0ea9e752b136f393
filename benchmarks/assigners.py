"""Bounded label assignment against stock: memory and time at 3,000 boxes an image, and time at 10."""

import numpy as np

import paddle_memsafe
from benchmarks.common import finish, time_ratio
from paddle_memsafe.integrations.shared.dry_run.peaks import Device
from paddle_memsafe.sizes import format_bytes
from tests.support import assigners

# The batch, and the rest of the call. The anchors are those of a square input at strides 8, 16 and 32.
CASES = {
    "task_aligned": (1, {"side": 640, "classes": 80}),
    "atss": (1, {"side": 640, "classes": 80}),
    "label_box": (1, {"side": 1280}),
    "hungarian": (4, {"queries": 300, "classes": 80, "use_focal_loss": True}),
}


def peak_of(call):
    device = Device()
    held = device.held()
    with device.measuring() as peak:
        call()
    return peak.bytes - held


def time_against_stock(call, rounds):
    """With `targets` off, a call goes straight to stock."""

    def run(targets):
        paddle_memsafe.enable(targets=targets)
        call()

    return time_ratio(lambda: run("bounded"), lambda: run("off"), rounds)


def main():
    rows, met = [], True
    for name, (batch, options) in CASES.items():
        crowded, few = (getattr(assigners, name)(np.random.default_rng(0), [n] * batch, **options) for n in (3000, 10))
        paddle_memsafe.enable(targets="bounded")
        ours = peak_of(crowded)
        paddle_memsafe.disable()
        stock = peak_of(crowded)
        ratios = ours / stock, time_against_stock(crowded, 1), time_against_stock(few, 200)
        rows.append(
            [name, format_bytes(stock), format_bytes(ours), f"{ratios[0]:.1%}", *(f"{r:.2f}" for r in ratios[1:])]
        )
        met &= ratios[0] <= 0.05 and ratios[1] <= 1 and ratios[2] <= 1.02
    finish(["Assigner", "Stock", "Bounded", "Share", "Time at 3,000", "Time at 10"], rows, met)


if __name__ == "__main__":
    main()
