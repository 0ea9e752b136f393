import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter

from paddle_memsafe.guards.tiles import SMALLEST_INPUT, capped_size, run_tiled

SIZES = st.tuples(st.integers(20, 900), st.integers(20, 900))
BUDGETS = st.integers(SMALLEST_INPUT, 400_000)


@settings(max_examples=150)
@given(SIZES, BUDGETS)
def test_a_local_filter_is_stitched_exactly_from_tiles_that_fit(size, most):
    image = np.random.default_rng(0).random(size)

    def predict(rows, columns):
        assert image[rows, columns].size <= most
        assert rows.start % 32 == columns.start % 32 == 0
        return {"maps": uniform_filter(image[rows, columns], 61, mode="constant")}

    np.testing.assert_allclose(run_tiled(predict, size, most)["maps"], uniform_filter(image, 61, mode="constant"))


@given(st.tuples(st.integers(32, 9000), st.integers(32, 200_000)), BUDGETS)
def test_a_capped_size_fits(size, most):
    height, width = capped_size(size, most)
    assert min(most, size[0] * size[1]) / 4 <= height * width <= most
    assert height % 32 == width % 32 == 0
