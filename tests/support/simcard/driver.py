"""For code that runs on the simulated cards: what their driver has seen. Cards have NVML's numbers."""

import ctypes
import os

_library = ctypes.CDLL("libnvidia-ml.so.1")
_library.simcard_is_touched.restype = ctypes.c_bool


def touched():
    """The cards on which a real driver would now hold a context for this process."""
    count = len(os.environ["SIMCARD_BYTES"].split(","))
    return [card for card in range(count) if _library.simcard_is_touched(card)]


def frees():
    """How many times Paddle has given memory back to the driver."""
    return _library.simcard_frees()


def occupy(card, size):
    """Take `size` bytes of a card, as another process would. A negative size gives them back."""
    _library.simcard_occupy(card, ctypes.c_ssize_t(size))
