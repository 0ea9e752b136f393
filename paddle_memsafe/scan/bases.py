"""The limits on configs that are built from other configs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..errors import MemSafeError

__all__ = ["check_base"]

_DEEPEST_BASE = 32
_MAX_FILES = 256


def check_base(config: object, key: str, path: Path, includers: Sequence[Path], files_read: int) -> None:
    """Refuse `path` if the chain of files under `key`, which began at `config`, is too long or runs in a circle."""
    if len(includers) > _DEEPEST_BASE or files_read > _MAX_FILES:
        raise MemSafeError(f"{config}: {key} goes over {_DEEPEST_BASE} levels deep or {_MAX_FILES} files")
    if any(path.samefile(other) for other in includers):
        raise MemSafeError(f"{path} includes itself through {key}")
