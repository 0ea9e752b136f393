"""What each `oversize` mode allows. Code outside `guards` asks this module, and never compares a mode itself.

Three kinds of caller differ in what `auto` does with an input that does not fit even in bands:

- A trainer's own evaluation tiles it or scales it down, as a last resort. See `allows_inexact` and `handling_of`.
- A deployed model raises an error. It is inexact only on request. See `for_deployed` and `asks_for_inexact`.
- A caller that is always exact, such as `protect`, raises an error under every mode. See `exact_only`.
"""

from __future__ import annotations

from enum import Enum, auto

from ..settings import Oversize, Settings

__all__ = [
    "BudgetRole",
    "Handling",
    "allows_bands",
    "allows_inexact",
    "asks_for_inexact",
    "asks_for_scaling",
    "budget_role",
    "exact_only",
    "for_deployed",
    "handling_of",
    "is_guarded",
    "makes_inputs_fit",
    "mode_in_force",
    "without_tiles",
]


def mode_in_force(settings: Settings) -> Oversize:
    """The `oversize` setting, or `off` if the whole toolkit is."""
    return settings.oversize if settings.enable else Oversize.OFF


def is_guarded(mode: str) -> bool:
    return mode != Oversize.OFF


def makes_inputs_fit(mode: str) -> bool:
    """Whether anything is tried for an input that does not fit whole."""
    return mode not in (Oversize.OFF, Oversize.ERROR)


def allows_bands(mode: Oversize) -> bool:
    return mode in (Oversize.AUTO, Oversize.BAND)


def allows_inexact(mode: Oversize) -> bool:
    """Whether an input may be tiled or scaled down, if only as a last resort."""
    return mode not in (Oversize.BAND, Oversize.ERROR)


def asks_for_inexact(mode: Oversize) -> bool:
    """Whether the user has chosen tiles or scaling down."""
    return mode in (Oversize.TILE, Oversize.CAP)


def asks_for_scaling(mode: Oversize) -> bool:
    """Whether the user has chosen scaling down, even where tiles could be stitched."""
    return mode is Oversize.CAP


def for_deployed(mode: Oversize) -> Oversize:
    """The mode for a deployed model, which has no last resort."""
    return Oversize.BAND if mode is Oversize.AUTO else mode


def exact_only(mode: Oversize) -> Oversize:
    """The mode for a caller that is always exact."""
    return Oversize.ERROR if mode is Oversize.ERROR else Oversize.BAND


def without_tiles(mode: Oversize) -> Oversize:
    """The mode for a network whose outputs, such as boxes, cannot be stitched."""
    return Oversize.AUTO if mode is Oversize.TILE else mode


class BudgetRole(Enum):
    """What a budget means for a network, where the user may have chosen it for something else, such as masks."""

    BINDING = auto()
    PREFERRED = auto()
    """The network keeps to it if bands can. Otherwise it may use whatever memory is free."""
    IGNORED = auto()


def budget_role(mode: Oversize) -> BudgetRole:
    if mode is Oversize.BAND:
        return BudgetRole.BINDING
    return BudgetRole.PREFERRED if mode is Oversize.AUTO else BudgetRole.IGNORED


class Handling(Enum):
    """What a trainer's own evaluation does with an input that does not fit whole."""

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
    if not makes_inputs_fit(mode):
        return Handling.FAILS
    if bands_fit:
        return Handling.BANDS
    return Handling.FAILS if mode == Oversize.BAND else Handling.LAST_RESORT
