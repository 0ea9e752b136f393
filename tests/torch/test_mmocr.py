"""MMOCR's real border map. Its two releases have the same name, so each test runs in a process of its own."""

import pytest

from paddle_memsafe.sizes import GIB, MIB
from tests.support.process import python

RELEASES = pytest.mark.parametrize("release", ["release_0", "release_1"])
START = "import json, sys, numpy as np, paddle_memsafe, mmocr_parts\npaddle_memsafe.enable()\n"
START += "targets = getattr(mmocr_parts, sys.argv[1])()\n"
PROPERTY = """
from hypothesis import given, settings, strategies as st
compared = []

@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 30), st.integers(1, 3), st.sampled_from([3, 4, 4, 9]), st.booleans(), st.booleans())
def compare(seed, count, vertices, is_whole, repeats_a_point):
    rng, polygons = np.random.default_rng(seed), []
    for _ in range(count):
        angles = np.sort(rng.uniform(0, 2 * np.pi, vertices))
        points = rng.uniform(-60, 150, 2) + np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(10, 90, (vertices, 1))
        points = np.concatenate([points, points[-1:]]) if repeats_a_point else points
        polygons.append(points.round() if is_whole else points)
    paddle_memsafe.enable(targets="off")
    try:
        stock = targets((96, 128), polygons)
    except ValueError:  # stock fails on some polygons that lie past the far edge, or shrink into several
        return
    paddle_memsafe.enable(targets="bounded")
    ours = targets((96, 128), polygons)
    np.testing.assert_allclose(ours[0], stock[0], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(ours[1], stock[1])
    compared.append(stock[0].max() > 0.6)

compare()
print("RESULT", json.dumps(int(sum(compared))))
"""
FAR_VERTEX = """
import tracemalloc
polygons = [[[10, 10], [300, 10], [30000, 30000], [10, 300]]]
tracemalloc.start()
drawn = float(targets((640, 640), polygons, "8/ballet_106.jpg")[0].max())
peak = tracemalloc.get_traced_memory()[1]
print("RESULT", json.dumps([drawn, peak]), flush=True)
paddle_memsafe.enable(targets="off")
try:
    targets((640, 640), polygons)
except MemoryError:
    print("stock ran out")
"""
FORK = """
import forks
paddle_memsafe.disable()
loss, transform = ([module for name, module in sys.modules.items() if name.endswith(end)] for end in ENDS)
kind, name = (loss[0].DBModuleLoss, "_draw_border_map") if loss else (transform[0].DBNetTargets, "draw_border_map")
setattr(kind, name, forks.forked(vars(kind)[name], "absolute_distance / distance", "(absolute_distance / distance) ** 2"))
polygons = [[[10, 10], [100, 14], [96, 60], [12, 50]]]
stock = targets((96, 128), polygons)
paddle_memsafe.enable()
print("RESULT", json.dumps([np.array_equal(targets((96, 128), polygons), stock) for _ in range(2)]))
""".replace("ENDS", repr((".db_module_loss", ".dbnet_targets")))


@RELEASES
def test_a_fork_keeps_its_arithmetic(release):
    run = python("-c", START + FORK, release)
    assert run.result == [True, True]
    assert ["draw_border_map is not code this version knows" in line for line in run.said] == [True]


@RELEASES
def test_the_maps_are_stocks(release):
    run = python("-c", START + PROPERTY, release)
    assert run.result > 80
    assert run.said == []


@RELEASES
def test_a_far_vertex_is_bounded_and_named(release):
    run = python("-c", START + FAR_VERTEX, release, cap=3 * GIB)
    drawn, peak = run.result
    assert (drawn, peak < 64 * MIB, "stock ran out" in run.out) == (pytest.approx(0.7, abs=0.01), True, True)
    assert "polygon-too-large [8/ballet_106.jpg]" in run.err
