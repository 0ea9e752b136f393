"""What a scan holds its estimates against."""

from __future__ import annotations

from dataclasses import dataclass

from ..terms import DeviceKind

__all__ = ["Limits"]


@dataclass(frozen=True)
class Limits:
    device: DeviceKind
    budget: int
    origin: str
    """Where the budget comes from, for display."""
    host: int
    """What loader workers may use between them."""
    shared_memory: int | None
