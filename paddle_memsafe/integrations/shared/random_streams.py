"""The global random streams of NumPy and of Python."""

from __future__ import annotations

import pickle
import random

import numpy as np

__all__ = ["RandomStreams"]


class RandomStreams:
    """Where both streams stood when this object was made."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)

    def have_moved(self) -> bool:
        now = np.random.get_state(legacy=False)  # nested dicts of arrays
        return random.getstate() != self._python or pickle.dumps(now) != pickle.dumps(self._numpy)

    def rewind(self) -> None:
        """This also takes back what other threads have drawn."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)
