"""A folder that all the processes of one user can find, and that nobody else can open."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path

__all__ = ["private_folder", "write_privately"]


def private_folder(parent: Path | None = None) -> Path:
    """It is made again each time, since a cleaner may have removed it. On Windows, each user has a temporary folder."""
    parent = parent or Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    user = os.getuid() if hasattr(os, "getuid") else None
    folder = parent / ("paddle-memsafe" if user is None else f"paddle-memsafe-{user}")
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if user is not None and (not stat.S_ISDIR(status.st_mode) or status.st_uid != user or status.st_mode & 0o077):
        raise PermissionError(f"{folder} is not a folder that only this user can open")
    return folder


def write_privately(path: Path, text: str) -> None:
    """Replace the file, whole or not at all, with one that only this user can read. Hold its lock meanwhile."""
    draft = path.with_suffix(".new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    draft.replace(path)
