"""A stack of masks that stays run-length encoded until someone asks for pixels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .rle import Rle, decode_toggles

__all__ = ["LazyMasks", "RleMasks", "decode_rle"]


def decode_rle(rle: Rle) -> np.ndarray:
    """The `[height, width]` uint8 bitmap of an RLE, in column-major order."""
    height, width = rle["size"]
    lengths = np.diff(decode_toggles(rle), prepend=0, append=height * width)
    return np.repeat((np.arange(len(lengths)) & 1).astype(np.uint8), lengths).reshape(width, height).T


class RleMasks(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for the `[N, height, width]` array of masks that a stock model returns.

    `masks[i]`, iteration and slices decode only the masks asked for; `numpy.asarray(masks)`, operators and other
    array methods decode all of them. Masks smaller than the largest are padded with -1, as stock pads them
    (0 for an unsigned dtype). It is read-only. `rles` holds the COCO RLE dicts.
    """

    ndim = 3

    def __init__(self, rles: Sequence[Rle], dtype: Any = np.int32) -> None:
        self.rles = list(rles)
        self.dtype = np.dtype(dtype)
        height, width = (max((rle["size"][axis] for rle in self.rles), default=0) for axis in (0, 1))
        self.shape = (len(self.rles), height, width)

    def numpy(self) -> RleMasks:
        """Itself: `Trainer.predict` calls this on every output that it keeps."""
        return self

    def __len__(self) -> int:
        return len(self.rles)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis or first is None or np.ndim(first) > 1 or any(np.ndim(part) for part in rest):
            return np.asarray(self)[key]
        chosen = np.arange(len(self))[first]
        dense = self._decode(chosen.reshape(-1))
        return dense[(slice(None) if chosen.ndim else 0, *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._decode(range(len(self))).astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(out, RleMasks) for out in kwargs.get("out", ())):
            return NotImplemented
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, RleMasks) else x for x in inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'RleMasks' has no attribute {name!r}; `paste: chunk` gives the stock tensor")
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"RleMasks(shape={self.shape}, dtype={self.dtype})"

    def _decode(self, indices: Any) -> np.ndarray:
        dense = np.full((len(indices), *self.shape[1:]), 0 if self.dtype.kind in "ub" else -1, self.dtype)
        for plane, index in zip(dense, indices):
            height, width = self.rles[index]["size"]
            plane[:height, :width] = decode_rle(self.rles[index])
        return dense


class LazyMasks(RleMasks):
    """`RleMasks` that stay encoded when several are selected, as long as each is taken whole.

    For code that filters or converts all the masks, and then goes through them one at a time.
    """

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        is_several = isinstance(first, slice) or np.ndim(first) == 1
        if is_several and len(rest) <= 2 and all(isinstance(part, slice) for part in rest):
            rles = [self.rles[index] for index in np.arange(len(self))[first]]
            sides = [(part, side) for rle in rles for part, side in zip(rest, rle["size"])]
            if all(part.indices(side) == (0, side, 1) for part, side in sides):
                return LazyMasks(rles, self.dtype)
        return super().__getitem__(key)

    def astype(self, dtype: Any) -> LazyMasks:
        return LazyMasks(self.rles, dtype)
