"""Finds the file that a label names, also where the trainer would not."""

from __future__ import annotations

import errno
import functools
import os
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

__all__ = ["Detour", "FoundPath", "PathFinder", "is_access_error", "is_url", "walk"]

_DEEPEST_PREFIX = 64
_URL = re.compile(r"[a-z][a-z0-9+.-]{1,15}://", re.I)
_WRONG_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)


def is_url(name: str) -> bool:
    return "://" in name and bool(_URL.match(name))


def is_access_error(error: BaseException | None) -> bool:
    """Whether a permission, a disk or a mount kept a file from being read. That says nothing about the file."""
    return isinstance(error, OSError) and error.errno not in (None, *_WRONG_PATH)


class Detour(Enum):
    """Why a path does not lead to its file as it is written."""

    BACKSLASHES = auto()
    PARENT_FOLDER = auto()
    """It starts one folder above the images, as PPOCRLabel writes it."""
    FOREIGN_PREFIX = auto()
    """It starts with folders of the tool or machine that made the labels."""


class FoundPath(NamedTuple):
    path: str
    name: str
    """What the label should say."""
    detour: Detour


class PathFinder:
    def __init__(self, images: str) -> None:
        self._root = os.path.join(images, "") if images else ""
        self.parent = os.path.dirname(os.path.abspath(images))
        self.detours: dict[Detour, tuple[str, str]] = {}
        """For each detour that was needed: the first name that needed it, and the file that it led to."""
        self._folders_for = functools.lru_cache(maxsize=1024)(self._candidate_folders)

    def as_written(self, name: str) -> str:
        """The path that the trainer opens."""
        return name if os.path.isabs(name) else self._root + name

    def search(self, name: str) -> FoundPath | None:
        """Look elsewhere for a file that is not at `as_written(name)`."""
        if is_url(name):
            return None
        folder, slash, file = name.replace("\\", "/").rpartition("/")
        for base, kept_folder, detour in self._folders_for(folder + slash):
            path = os.path.join(base, kept_folder + file)
            if kept_folder + file == name and base == self._root:
                continue
            if os.path.isfile(path):
                self.detours.setdefault(detour, (name, path))
                if "\\" in name and detour is Detour.PARENT_FOLDER:
                    self.detours.setdefault(Detour.BACKSLASHES, (name, path))
                return FoundPath(path, kept_folder + file, detour)
        return None

    def _candidate_folders(self, folder: str) -> list[tuple[str, str, Detour]]:
        """Where the files of a label's folder may be: a base, the part of the folder below it, and the detour."""
        if os.path.isdir(os.path.join(self._root, folder) or "."):
            # The folder is there, so a file of the same name elsewhere is another image.
            return [(self._root, folder, Detour.BACKSLASHES)]
        if os.path.isdir(os.path.join(self.parent, folder)) and not folder.startswith("../"):
            return [(self.parent, folder, Detour.PARENT_FOLDER)]
        parts = folder.split("/")[1:][-_DEEPEST_PREFIX:]
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return [
            (self._root, tail, Detour.FOREIGN_PREFIX)
            for tail in tails
            if not tail.startswith(("/", "../")) and os.path.isdir(os.path.join(self._root, tail) or ".")
        ]


def walk(top: str, deepest: int = 64) -> Iterator[tuple[str, list[str]]]:
    """Folders and their files, in order, without hidden ones. Links are followed, but no folder is visited twice."""
    seen = set()
    for folder, children, files in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        wanted = real not in seen and folder[len(top) :].count(os.sep) <= deepest
        seen.add(real)
        children[:] = sorted(name for name in children if wanted and not name.startswith((".", "__MACOSX")))
        if wanted:
            yield folder, sorted(name for name in files if not name.startswith("._"))
