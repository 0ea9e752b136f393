"""Writes a copy of a label file that the trainer can read. The copy differs only in the ways that the result lists."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from ...errors import MemSafeError
from ...terms import Code
from ...text import TextFile
from ..checks.files import check_file, place_of
from ..checks.sources import mended_path
from ..checks.splits import Progress
from ..labels import FileQuirk, LabelFormat, Sample, Source, detect_format, read_samples
from ..labels.paths import Detour
from .changes import Changes
from .json_files import copy_json
from .lists import copy_lines

__all__ = ["Changes", "mend"]

_PROGRESS_EVERY = 512
_QUIRK_CURES = {
    FileQuirk.BYTE_ORDER_MARK: "removed the byte order mark",
    FileQuirk.BLANK_LINE: "removed blank lines",
    FileQuirk.CARRIAGE_RETURNS: "replaced carriage returns with line feeds",
}


def mend(
    source: Source,
    max_boxes: int | None = None,
    renumber_ids: bool = False,
    progress: Progress = lambda source, done: None,
) -> Changes:
    """Write `NAME.mended.EXT` beside the labels, whole or not at all. No file is ever overwritten."""
    labels = source.labels or ""
    if not os.path.isdir(source.images):
        raise MemSafeError(f"{source.images} is not a folder")
    source.format = detect_format(source)
    if source.format is LabelFormat.LMDB:
        raise MemSafeError(f"{labels} is an LMDB, which cannot be mended")
    if not source.format.is_one_file:
        raise MemSafeError(f"{labels} is a folder, and mend copies one file; scan prints a fix for each bad file in it")
    if renumber_ids and source.format is not LabelFormat.COCO:
        raise MemSafeError(f"--renumber-ids is for COCO files, and {labels} is not one")
    changes = Changes(mended_path(labels), source.text.encoding.name)
    _refuse_existing(changes.target)
    if not source.text.encoding.sure:
        raise _doubt_about_encoding(source, source.text.encoding.name)

    _judge_samples(source, max_boxes, changes, progress)
    changes.cures += [cure for quirk, cure in _QUIRK_CURES.items() if quirk in source.quirks]
    with _written_atomically(changes.target) as out:
        if source.format in (LabelFormat.COCO, LabelFormat.MMOCR):
            copy_json(source, changes, renumber_ids, out)
        else:
            copy_lines(source, changes, out)
    return changes


def _judge_samples(source: Source, max_boxes: int | None, changes: Changes, progress: Progress) -> None:
    """Decide which samples go, and which paths change."""
    names_by_file: dict[str, str] = {}
    kept = 0
    for count, sample in enumerate(read_samples(source), 1):
        checked = check_file(sample, source)
        reasons = [str(fault.code) for fault in checked.faults if fault.fix is None]
        if checked.header and any(polygon.is_far_outside(checked.header[:2]) for polygon in sample.polygons):
            reasons.append(Code.POLYGON_TOO_LARGE)
        if max_boxes is not None and (sample.instances or 0) > max_boxes:
            reasons.append(Code.DENSE_GROUND_TRUTH)
        if Code.MISSING_FILE in reasons:
            _refuse_misread_name(sample, source)
        if reasons:
            changes.leave_out(sample, f"{checked.path or place_of(sample, source)}: {', '.join(reasons)}")
        elif checked.path and sample.name:
            kept += 1
            if checked.faults:
                changes.keep_in_doubt(f"{checked.path}: {checked.faults[0].message}")
            name = sample.name.replace("\\", "/")
            other = names_by_file.setdefault(checked.path, name)
            if other != name and Detour.FOREIGN_PREFIX in source.paths.detours:
                raise MemSafeError(
                    f"{source.labels} names both {other} and {name}, which would be the same image without their "
                    "prefixes. Put the images in folders that tell them apart"
                )
        if count % _PROGRESS_EVERY == 0:
            progress(source, count)
    if not kept:
        example = next(iter(changes.left_out.values()), "it lists none")
        raise MemSafeError(f"no sample of {source.labels} is sound ({example}); is {source.images} the right folder?")


def _refuse_misread_name(sample: Sample, source: Source) -> None:
    """A few short GBK words can also be valid UTF-8. An image that is there under the other reading must not be lost."""
    if sample.name and not sample.name.isascii() and not source.encoding:
        for other in ("utf-8", "gb18030"):
            with suppress(ValueError):
                name = sample.name.encode(source.text.encoding.name).decode(other)
                if os.path.exists(source.paths.as_written(name)):
                    break
        else:
            return
        raise _doubt_about_encoding(source, other)


def _doubt_about_encoding(source: Source, likeliest: str) -> MemSafeError:
    words = TextFile(source.text.path, likeliest).first_words()
    return MemSafeError(
        f"the encoding of {source.labels} cannot be told for sure. Read as {likeliest}, it says {words!r}. "
        f"If that is right, give --encoding {likeliest}; if it is garbled, give the encoding that it was saved in"
    )


def _refuse_existing(target: str) -> None:
    if os.path.lexists(target):
        raise MemSafeError(f"{target} already exists; remove it first")


@contextmanager
def _written_atomically(target: str) -> Iterator[IO[str]]:
    """A trainer must never find half a file under the final name, even after a kill or a power cut."""
    partial = f"{target}.{os.getpid()}.partial"
    try:
        with open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        _refuse_existing(target)
        os.replace(partial, target)
    except OSError as error:
        raise MemSafeError(f"cannot write {target}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(partial)
