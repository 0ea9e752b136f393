"""Has a checkpoint written in a scratch folder first, so that a kill leaves the earlier one of that name whole."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["move_files", "scratch_in"]


@contextmanager
def scratch_in(folder: str, logger: logging.Logger) -> Iterator[str]:
    """A new folder inside `folder`. Meanwhile, `logger` names `folder` where it would name the new one."""
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="memsafe_unfinished_", dir=folder) as scratch:
        scratch = os.path.normpath(scratch)

        def name_the_real_folder(record: logging.LogRecord) -> bool:
            record.msg = str(record.msg).replace(scratch, os.path.normpath(folder))
            return True

        logger.addFilter(name_the_real_folder)
        try:
            yield scratch
        finally:
            logger.removeFilter(name_the_real_folder)


def move_files(scratch: str, folder: str) -> None:
    """The weights get their name last, so a new checkpoint that a kill cuts off cannot be loaded."""
    files = [path for path in Path(scratch).rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: file.suffix == ".pdparams"):
        target = Path(folder, file.relative_to(scratch))
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
