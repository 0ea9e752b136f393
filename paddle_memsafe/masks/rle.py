"""COCO's run-length strings, to and from *toggles*: the column-major pixel positions where a mask changes value.

pycocotools converts counts to a string one Python object at a time, which takes longer than the whole paste.
These functions write the same bytes with array operations.
"""

from __future__ import annotations

from typing import Any

import numpy as np

__all__ = ["Rle", "decode_toggles", "empty_rle", "encode_toggles"]

Rle = dict[str, Any]


def encode_toggles(toggles: np.ndarray, count: int, size: tuple[int, int]) -> list[Rle]:
    """RLEs of `count` masks from sorted int64 toggles, an even number for each mask.

    Mask `n` owns positions `n * (pixels + 1)` to `n * (pixels + 1) + pixels`. Equal toggles cancel.
    """
    pixels = size[0] * size[1]
    toggles = _cancel_pairs(toggles)
    origins = np.arange(count) * (pixels + 1)
    ends = np.searchsorted(toggles, origins + pixels)
    # Each mask's last run ends at `pixels`. A toggle is already there if the last pixel is set.
    unclosed = ends == np.searchsorted(toggles, origins + pixels, "right")
    run_ends = np.insert(toggles, ends[unclosed], (origins + pixels)[unclosed])
    firsts = np.searchsorted(run_ends, origins)

    counts = np.empty_like(run_ends)
    np.subtract(run_ends[1:], run_ends[:-1], out=counts[1:])
    counts[firsts] = run_ends[firsts] - origins
    # From the fourth on, the format stores a count as its difference from the one two before.
    values = np.empty_like(counts)
    np.subtract(counts[2:], counts[:-2], out=values[2:])
    plain = np.minimum(firsts[:, None] + np.arange(3), len(counts) - 1)
    values[plain] = counts[plain]
    return [{"size": [size[0], size[1]], "counts": text} for text in _to_text(values, firsts)]


def empty_rle(size: tuple[int, int]) -> Rle:
    """The RLE of a mask with no pixel set."""
    return encode_toggles(np.zeros(0, np.int64), 1, size)[0]


def decode_toggles(rle: Rle) -> np.ndarray:
    """One mask's toggles, an even number of them: run starts and run ends in turn."""
    text = rle["counts"]
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    digits = codes & 31
    digits[lasts] -= (codes[lasts] & 16) * 2
    places = np.arange(len(codes)) - np.repeat(firsts, lasts - firsts + 1)
    counts = np.add.reduceat(digits << (5 * places), firsts)
    counts[1::2] = np.cumsum(counts[1::2])
    counts[2::2] = np.cumsum(counts[2::2])
    return np.cumsum(counts)[: len(counts) // 2 * 2]


def _cancel_pairs(toggles: np.ndarray) -> np.ndarray:
    """Drop runs of no length, and join runs that touch, as those across a column's end do."""
    repeats = np.flatnonzero(toggles[1:] == toggles[:-1])
    if not len(repeats):
        return toggles
    # Within a streak of equal toggles, every other repeat starts a pair.
    new_streak = np.concatenate([[True], repeats[1:] != repeats[:-1] + 1])
    streak_start = np.maximum.accumulate(np.where(new_streak, repeats, 0))
    pairs = repeats[(repeats - streak_start) & 1 == 0]
    keep = np.ones(len(toggles), bool)
    keep[pairs] = keep[pairs + 1] = False
    return toggles[keep]


def _to_text(values: np.ndarray, firsts: np.ndarray) -> list[str]:
    """Write signed values five bits to a character, low bits first, and cut the text before each of `firsts`."""
    chars = values.astype(np.uint8)
    chars &= 31
    chars += 48
    # An outline moves little from column to column, so most values take one character.
    long = np.flatnonzero((values + 16).view(np.uint64) > 31)
    cuts = firsts
    if len(long):
        chars[long] += 32
        big = values[long]
        places = int(np.abs(big).max()).bit_length() // 5 + 1
        shifted = big[:, None] >> (5 * np.arange(places + 1))
        more = (shifted + 16).view(np.uint64) > 31
        rows, columns = np.nonzero(more)
        tails = (shifted[rows, columns + 1] & 31) + 32 * more[rows, columns + 1] + 48
        owners = long[rows]
        slots = owners + np.arange(1, len(owners) + 1)
        is_head = np.ones(len(chars) + len(owners), bool)
        is_head[slots] = False
        heads, chars = chars, np.empty(len(is_head), np.uint8)
        chars[is_head] = heads
        chars[slots] = tails
        cuts = firsts + np.searchsorted(owners, firsts)
    text = chars.tobytes().decode("ascii")
    bounds = cuts.tolist() + [len(text)]
    return [text[start:stop] for start, stop in zip(bounds, bounds[1:])]
