"""What `scan` and `dry-run` both advise for an input that would be tiled or scaled down as a last resort."""

from __future__ import annotations

from ...sizes import format_bytes

__all__ = ["fix_for_exact_result"]


def fix_for_exact_result(in_bands: int) -> str:
    return f"For the exact result, give it {format_bytes(in_bands)}. Otherwise no change is needed."
