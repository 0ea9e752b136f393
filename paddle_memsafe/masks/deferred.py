"""Ground-truth masks that are drawn one at a time, when a resize comes to read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

__all__ = ["DeferredMasks"]

Step = Callable[[np.ndarray], np.ndarray]


class DeferredMasks:
    """Acts as an `[N, height, width]` uint8 array for what augmentations do to one: flip, crop, select and iterate."""

    def __init__(self, draw: Sequence[Callable[[], np.ndarray]], steps: Sequence[Step] = ()) -> None:
        self._draw, self._steps = list(draw), tuple(steps)

    def then(self, step: Step) -> DeferredMasks:
        """These masks, with `step` applied to each."""
        return DeferredMasks(self._draw, (*self._steps, step))

    def __len__(self) -> int:
        return len(self._draw)

    def __iter__(self) -> Iterator[np.ndarray]:
        for draw in self._draw:
            mask = draw()
            for step in self._steps:
                mask = step(mask)
            yield mask

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        chosen = np.arange(len(self))[first]
        masks = self.then(lambda mask: mask[tuple(rest)])
        if not chosen.size:  # a resize passes over no masks, so they must already be an array
            return np.zeros((0, *next(iter(masks)).shape), np.uint8)
        masks._draw = [self._draw[index] for index in chosen.reshape(-1)]
        return masks if chosen.ndim else next(iter(masks))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype or np.uint8)

    def any(self) -> bool:
        return any(mask.any() for mask in self)

    def take(self, indices: Any, axis: int | None = None, **options: Any) -> Any:
        """What `numpy.take` calls."""
        return self[np.asarray(indices, np.intp)] if axis == 0 else np.asarray(self).take(indices, axis, **options)
