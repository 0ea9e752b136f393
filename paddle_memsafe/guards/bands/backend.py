"""What running in bands needs from a framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from .arguments import Arguments

__all__ = ["Backend", "Handler", "PeakMeter"]

Handler = Callable[[Any, Callable[..., Any], Arguments], Any]
"""Takes the place of a layer's forward pass. It is given the layer, that forward pass and its arguments."""


class PeakMeter(Protocol):
    def now(self) -> int:
        """The bytes that are allocated."""

    def take_peak(self) -> int:
        """The most that has been allocated since the last call of this method."""


class Backend(Protocol):
    """For one network. Its tensors must have `shape` and `dtype`."""

    def is_tensor(self, value: Any) -> bool: ...

    def is_float(self, tensor: Any) -> bool: ...

    def bytes_of(self, tensor: Any) -> int: ...

    def empty(self, shape: Sequence[int], dtype: Any) -> Any: ...

    def copy_rows(self, tensor: Any, start: int, stop: int) -> Any:
        """`tensor[:, :, start:stop]`, sharing no memory with it."""

    def write_rows(self, target: Any, start: int, source: Any, rows: range) -> None:
        """Copy these rows of `source` into `target`, from row `start` on."""

    def release(self, tensor: Any) -> None:
        """Free the tensor's memory, and leave it with a shape that no operator will take."""

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """As float32."""

    def from_numpy(self, values: np.ndarray, dtype: Any) -> Any: ...

    def rounding(self) -> float:
        """By what share of their size two results may differ, if they were computed on inputs of different heights."""

    def intercepting(self, handler: Handler | None) -> AbstractContextManager[None]:
        """Inside this block, the calling thread's calls of the network's layers go to `handler`. Blocks may nest."""

    def forward_of(self, layer: Any) -> Callable[..., Any]:
        """The layer's own forward pass, even while it is intercepted."""

    def metering(self) -> AbstractContextManager[PeakMeter]: ...

    def experimenting(self) -> AbstractContextManager[None]:
        """After this block, the layers' attributes and the random streams are as they were before it."""

    def state_of(self, layer: Any) -> object:
        """A value that is no longer equal after the layer has stored something on itself."""

    def is_opaque(self, layer: Any) -> bool:
        """Whether the layer is a compiled program, whose inside cannot be examined."""

    def has_hooks(self, layer: Any) -> bool:
        """Whether other code looks at the layer's inputs or outputs."""

    def is_plain_convolution(self, layer: Any) -> bool: ...

    def convolve_rows(self, layer: Any, x: Any, start: int, stop: int) -> Any:
        """Those rows of a plain convolution's output, and no others. Rows past its end are left out; None if all are."""
