"""Parts of the small inputs on which the mask heads' guards are compared with stock code, and that comparison.

The masks are noise, so that many pixels lie near the threshold, and a small change of the arithmetic flips some.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...masks import RleMasks, to_numpy

__all__ = ["BOXES", "IMAGE", "INPUT", "SCORES", "in_full_precision", "is_same_output", "noise", "tensor"]

IMAGE = (75, 103)
INPUT = (43, 59)
"""The size of that image inside the network, before padding."""
BOXES = np.array(
    [
        [3.3, 4.1, 97.6, 70.2],
        [-6.4, -3.7, 40.9, 33.3],  # over the near edges
        [60.2, 41.8, 110.5, 80.6],  # over the far edges
        [20.7, 50.4, 26.1, 55.9],  # smaller than its mask
        [10.1, 12.6, 90.3, 19.2],
        [70.0, 5.0, 82.0, 66.0],
    ]
)
SCORES = np.array([0.97, 0.9, 0.8, 0.7, 0.55, 0.12])

_TIES = 3  # pixels so near the threshold that rounding decides
_TOLERANCE = 1e-4


def tensor(values: Any, dtype: str = "float32") -> Any:
    import paddle

    return paddle.to_tensor(np.asarray(values, dtype))


def noise(*shape: int, low: float = 0.0, high: float = 1.0) -> np.ndarray:
    """The same values at each call, from a generator of their own."""
    return np.random.default_rng(shape).uniform(low, high, shape)


@contextmanager
def in_full_precision() -> Iterator[None]:
    """Under AMP, stock's own rounding would hide a difference, or look like one."""
    import paddle

    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        yield


def is_same_output(found: Any, expected: Any) -> bool:
    """Whether a guard's output has the shapes, dtypes and values of stock's. Masks may differ at a few ties."""
    if isinstance(expected, (tuple, list)):
        return len(found) == len(expected) and all(map(is_same_output, found, expected))
    if found is None or expected is None:
        return found is expected
    ours, theirs = np.asarray(found) if isinstance(found, RleMasks) else to_numpy(found), to_numpy(expected)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    differs = ~np.isclose(ours, theirs, rtol=0, atol=_TOLERANCE, equal_nan=True)
    return bool(differs.sum() <= (_TIES if ours.ndim == 3 else 0))
