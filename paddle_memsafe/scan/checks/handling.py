"""What the `oversize` setting does with an input that does not fit whole. `scan` and `dry-run` both judge by this."""

from __future__ import annotations

from enum import Enum, auto

from ...settings import Oversize
from ...sizes import format_bytes

__all__ = ["Handling", "fix_for_exact_result", "handling_of"]


class Handling(Enum):
    BANDS = auto()
    """It runs in bands, with the same result."""
    AS_ASKED = auto()
    """It is tiled or scaled down, as the user chose."""
    LAST_RESORT = auto()
    """It is tiled or scaled down because bands do not fit. That is not exact, and the user did not choose it."""
    FAILS = auto()


def handling_of(mode: str, bands_fit: bool, can_tile: bool) -> Handling:
    """`can_tile` says whether the network's outputs can be stitched. If not, `tile` acts as `auto`."""
    if mode == Oversize.CAP or (mode == Oversize.TILE and can_tile):
        return Handling.AS_ASKED
    if mode in (Oversize.OFF, Oversize.ERROR):
        return Handling.FAILS
    if bands_fit:
        return Handling.BANDS
    return Handling.FAILS if mode == Oversize.BAND else Handling.LAST_RESORT


def fix_for_exact_result(in_bands: int) -> str:
    return f"For the exact result, give it {format_bytes(in_bands)}. Otherwise no change is needed."
