"""Where a service's records go, and which of them are deleted as its workers come and go."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ..diagnose.runs import has_gone
from ..errors import MemSafeError
from ..probes.private_folder import private_folder
from ..records.lines import Header
from ..records.reader import end_state, kinds_of_finding, read_header
from ..terms import Code, RunState

__all__ = ["default_folder", "prune", "spare_folder"]

_DEFAULT = "memsafe"
_KILLED = str(Code.PROCESS_KILLED)
_ANY = "any"
_KEPT_OF_A_KIND = 4
_KILLS_KEPT = 10


def default_folder() -> str:
    """`memsafe/` in the current folder, or its `spare_folder` if nothing can be written there."""
    with suppress(OSError):
        os.makedirs(_DEFAULT, exist_ok=True)
        tempfile.TemporaryFile(dir=_DEFAULT).close()
        return _DEFAULT
    with suppress(OSError):
        return str(spare_folder(Path(_DEFAULT)))
    return _DEFAULT  # the writer says why it cannot


def spare_folder(wanted: Path) -> Path:
    """The temporary folder that stands in for `wanted`. Raises OSError if there can be none."""
    name = hashlib.sha256(os.fsencode(wanted.resolve())).hexdigest()[:12]
    return private_folder(Path(tempfile.gettempdir())) / f"records-{name}"


def prune(folder: Path, service: str) -> None:
    """Delete records of the workers of `service` that have gone.

    The latest stay, and so do the latest with each kind of finding. So no number of uneventful workers, or of refusals,
    can push a kill or a leak out.
    """
    by_worker: dict[tuple[int, float], list[Path]] = {}
    for path, header in sorted(_headers(folder).items(), key=lambda item: item[1].time):
        if header.service == service and has_gone(header):
            by_worker.setdefault((header.pid, header.pid_started), []).append(path)
    if len(by_worker) <= _KEPT_OF_A_KIND:
        return
    seen: Counter[str] = Counter()
    for *earlier, last in sorted(by_worker.values(), key=lambda paths: _written_at(paths[-1]), reverse=True):
        with suppress(OSError):  # another worker may be pruning too
            kinds = {_ANY, *kinds_of_finding(last)}
            if end_state(last) in (None, RunState.KILLED):
                kinds.add(_KILLED)
            seen.update(kinds)
            is_kept = any(seen[kind] <= (_KILLS_KEPT if kind == _KILLED else _KEPT_OF_A_KIND) for kind in kinds)
            for path in earlier if is_kept else [*earlier, last]:  # the last file repeats the findings
                path.unlink()


def _headers(folder: Path) -> dict[Path, Header]:
    headers = {}
    for path in folder.glob("run-*.jsonl"):
        with suppress(MemSafeError):
            headers[path] = read_header(path)
    return headers


def _written_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0
