"""Masks and boxes like a trained Mask R-CNN's, for tests and benchmarks."""

import numpy as np


def blob_masks(rng, count, side=28):
    """Smooth, wobbly discs that fill most of their box."""
    y, x = (np.mgrid[:side, :side] + 0.5) / side * 2 - 1
    angle, distance = np.arctan2(y, x), np.hypot(y, x)
    masks = []
    for _ in range(count):
        wobble = sum(rng.uniform(0, 0.08) * np.sin(k * angle + rng.uniform(0, 6.3)) for k in (2, 3, 5))
        masks.append(1 / (1 + np.exp((distance - rng.uniform(0.7, 0.95) - wobble) * 15)))
    return np.array(masks, np.float32)


def log_uniform_boxes(rng, count, size):
    """Boxes inside the image, with sides log-uniform from 3% to 90% of it."""
    extent = np.array(size[::-1])
    sides = np.exp(rng.uniform(np.log(0.03), np.log(0.9), (count, 2))) * extent
    corner = rng.uniform(0, 1, (count, 2)) * (extent - sides)
    return np.hstack([corner, corner + sides]).astype(np.float32)
