"""Importing this lets PaddleDetection 2.6.0, the newest release on PyPI, run on Paddle 2.6 and later."""

import zlib  # noqa: F401  (Paddle 2.6 crashes if this loads after it)

import paddle

_concat = paddle.concat


def concat(x, axis=0, name=None):
    """That release predates 0-D tensors, and concatenates what are now scalars."""
    if isinstance(x, (list, tuple)):
        x = [part.reshape([1]) if getattr(part, "ndim", 1) == 0 else part for part in x]
    return _concat(x, axis, name)


paddle.concat = concat
