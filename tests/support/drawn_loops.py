"""Loops like those of `loops.py`, whose rates and lengths are drawn from the seed. `benchmarks/leak_verdicts.py` runs them.

A leak adds 60 to 500 MiB in all, over 400 to 3,000 steps. Its holder is always `kept`.
"""

import gc
import types
from collections import deque

import numpy as np


def _length_and_rate(rng):
    length = int(np.exp(rng.uniform(np.log(400), np.log(3000))))
    return length, rng.uniform(60, 500) / length


def a_leak(rng, block):
    (length, rate), kept = _length_and_rate(rng), []
    for _ in range(length):
        yield {}
        kept.append(block(rate * rng.uniform(0.5, 1.5)))


def a_leak_among_batches_of_random_sizes(rng, block):
    (length, rate), kept, largest = _length_and_rate(rng), [], rng.uniform(1, 6)
    for _ in range(length):
        yield {}
        batch = block(rng.uniform(0.1, largest))  # noqa: F841
        kept.append(block(rate))


def a_leak_with_epochs_that_leave_holes(rng, block):
    (length, rate), kept, epochs = _length_and_rate(rng), [], int(rng.integers(3, 9))
    for epoch in range(epochs):
        labels = [block(0.05) for _ in range(int(rng.integers(200, 1000)))]
        for _ in range(length // epochs):
            yield {"epoch": epoch}
            kept.append(block(rate))
        labels.clear()


def a_leak_and_one_large_free(rng, block):
    (length, rate), kept = _length_and_rate(rng), []
    labels, freed_at = [block(0.1) for _ in range(int(rng.integers(500, 3000)))], int(rng.integers(220, length))
    for step in range(length):
        yield {}
        kept.append(block(rate))
        if step == freed_at:
            labels.clear()


def a_cache_that_fills(rng, block):
    (length, rate), cache = _length_and_rate(rng), []
    for step in range(int(length * rng.uniform(1.6, 2.5))):
        yield {}
        cache += [block(rate)] if step < length else []


def a_cache_that_the_first_epoch_fills(rng, block):
    (length, rate), cache = _length_and_rate(rng), {}
    for epoch in range(int(rng.integers(2, 4))):
        for index in rng.permutation(length):
            yield {"epoch": epoch}
            cache.setdefault(index, block(rate))


def results_that_each_epoch_clears(rng, block):
    length, rate = _length_and_rate(rng)
    for epoch in range(int(rng.integers(2, 5))):
        results = []
        for _ in range(length // 2):
            yield {"epoch": epoch}
            results.append(block(rate))


def a_deque_with_a_limit(rng, block):
    length, rate = _length_and_rate(rng)
    recent = deque(maxlen=int(length * rng.uniform(0.3, 1.2)))
    for _ in range(length):
        yield {}
        recent.append(block(rate))


def garbage(rng, block):
    length, rate = _length_and_rate(rng)
    gc.set_threshold(100_000)
    for _ in range(length):
        yield {}
        batch = types.SimpleNamespace(images=block(rate * rng.uniform(0.5, 1.5)))
        batch.itself = batch


LEAKING = [a_leak, a_leak_among_batches_of_random_sizes, a_leak_with_epochs_that_leave_holes, a_leak_and_one_large_free]
HEALTHY = [
    a_cache_that_fills,
    a_cache_that_the_first_epoch_fills,
    results_that_each_epoch_clears,
    a_deque_with_a_limit,
    garbage,
]
