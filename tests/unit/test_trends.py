import numpy as np
import pytest

from paddle_memsafe.diagnose.trends import LeakDetector
from paddle_memsafe.sizes import GIB, MIB
from paddle_memsafe.terms import Series

STEPS = np.arange(12_000)


def first_alarm(values, series=Series.GPU):
    detector = LeakDetector()
    return next(((step, g) for step, value in enumerate(values.tolist()) if (g := detector.add({series: value}))), None)


@pytest.mark.parametrize(
    ("rate", "noise", "every", "within"), [(3.6e6, 50e6, 1, 200), (30e3, 1e6, 1, 700), (1e6, 0, 100, 2600)]
)
def test_leaks_are_found_with_their_rate(rate, noise, every, within):
    values = GIB + STEPS // every * every * rate + np.random.default_rng(0).uniform(0, noise, len(STEPS))
    step, growth = first_alarm(values)
    assert step < within
    assert growth.per_step == pytest.approx(rate, rel=0.15)


@pytest.mark.parametrize(
    "shape",
    [
        1 - np.exp(-STEPS / 60),
        1 - np.exp(-STEPS / 150),
        np.sqrt(STEPS / 12_000),
        np.log1p(STEPS) / 10,
        STEPS > 100,
        STEPS % 97 == 0,
        STEPS % 100 / 100,
    ],
)
def test_warm_up_jumps_spikes_and_sawteeth_are_not(shape):
    assert first_alarm(GIB + shape * GIB + np.random.default_rng(0).uniform(0, MIB, len(STEPS))) is None
