"""Checks that a sample's label is sound, and that its image is there and can be decoded."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import MemSafeError
from ...terms import Code, Severity
from ..headers import Header, header_of_bytes, header_of_file
from ..headers.opencv import MAX_PIXELS, MAX_PIXELS_VARIABLE
from ..labels import LabelFormat, OwnFormat, Sample, Source
from ..labels.paths import FoundPath, is_access_error, is_url
from ..spec import Fix

__all__ = ["CheckedFile", "Fault", "check_file", "place_of"]


class Fault(NamedTuple):
    """A finding about one sample, before its path and its fix are filled in."""

    code: Code
    severity: Severity
    message: str
    fix: Fix | None = None
    """None where the remedy is to correct the sample or to leave it out. `mend` leaves out only such samples."""
    bytes: int | None = None


_IS_URL = Fault(
    Code.MISSING_FILE,
    Severity.WARNING,
    "This is a URL. It was not fetched, so its size is unknown; only PaddleOCR 3.7 reads URLs.",
    Fix("To have these images checked, or to use another trainer, download them and give their paths in the labels."),
)
_IS_MISSING = Fault(
    Code.MISSING_FILE,
    Severity.ERROR,
    "There is no such file. The trainer goes on without it, which skews the metric in evaluation.",
)
_IS_BEYOND_LOCALE = Fault(
    Code.MISSING_FILE,
    Severity.ERROR,
    "This name cannot be written in the locale's encoding, so Python cannot look for the file.",
    Fix("Set the environment variable PYTHONUTF8 to 1, here and for the trainer."),
)
_CUT_AND_DECODED = Fault(
    Code.TRUNCATED_IMAGE,
    Severity.WARNING,
    "The file is cut off. OpenCV decodes what is there, and leaves the rest grey.",
)
_CUT_AND_REFUSED = Fault(Code.TRUNCATED_IMAGE, Severity.ERROR, "The file is cut off, and OpenCV cannot decode it.")
_RESTORE_ACCESS = Fix("The file may be sound: check its permissions, and the disk or mount that holds it.")
_KEEP_THE_FILE = Fix("The file is sound: convert it to PNG or JPEG, or install an OpenCV that reads it.")


@dataclass
class CheckedFile:
    path: str | None
    faults: list[Fault]
    header: Header | None = None
    """None if the image cannot be loaded."""
    found: FoundPath | None = None
    """Set if the image is not where its label says."""


def place_of(sample: Sample, source: Source) -> str:
    """Where a sample's label is written."""
    return (sample.label_file or source.labels or source.images) + (f" line {sample.line}" if sample.line else "")


def check_file(sample: Sample, source: Source) -> CheckedFile:
    checked = CheckedFile(sample.name, [])
    if sample.problem:
        place = place_of(sample, source)
        message = f"{sample.problem}." if sample.problem.startswith(place) else f"{place}: {sample.problem}."
        severity = Severity.WARNING if sample.tolerated else Severity.ERROR
        checked.faults.append(Fault(Code.BAD_LABEL, severity, message, Fix(sample.advice) if sample.advice else None))
    if sample.name is None or (source.format is LabelFormat.LMDB and sample.data is None):
        return checked
    if is_url(sample.name):
        checked.faults.append(_IS_URL)
        return checked
    try:
        header = _read_header(sample.name, sample, source, checked)
    except FileNotFoundError as error:
        is_locale = isinstance(error.__context__, UnicodeEncodeError) and sys.getfilesystemencoding() != "utf-8"
        checked.faults.append(_IS_BEYOND_LOCALE if is_locale else _missing(source))
    except MemSafeError as error:
        fix = _RESTORE_ACCESS if is_access_error(error.__context__) else None
        checked.faults.append(Fault(Code.UNREADABLE_IMAGE, Severity.ERROR, f"The image cannot be read: {error}.", fix))
    else:
        _check_header(header, sample, checked)
    if sample.mask and (fault := _mask_fault(sample.mask, sample, source, checked.header)):
        checked.faults.append(fault)
    return checked


def _missing(source: Source) -> Fault:
    if isinstance(source.format, OwnFormat):
        return _IS_MISSING._replace(message=f"There is no such file. {source.format.if_missing}")
    return _IS_MISSING


def _mask_fault(path: str, sample: Sample, source: Source, image: Header | None) -> Fault | None:
    """Label images are read with Pillow, which applies no EXIF rotation and refuses a file that is cut off."""
    try:
        mask = header_of_file(path)
    except FileNotFoundError:
        missing = _missing(source)
        return missing._replace(message=f"Its label is {path}. {missing.message}")
    except MemSafeError as error:
        fix = _RESTORE_ACCESS if is_access_error(error.__context__) else None
        return Fault(Code.UNREADABLE_IMAGE, Severity.ERROR, f"Its label, {path}, cannot be read: {error}.", fix)
    if mask.truncated:
        return Fault(Code.TRUNCATED_IMAGE, Severity.ERROR, f"Its label, {path}, is cut off.")
    height, width = (mask.width, mask.height) if mask.rotated else (mask.height, mask.width)
    if image is None:
        return None
    for layers in {1, sample.mask_layers}:
        if (height, width) in ((image.height * layers, image.width), (image.height, image.width * layers)):
            return None
    turned = " after its EXIF rotation" if image.rotated else ""
    message = f"Its label, {path}, is {width}x{height}, but the image is {image.width}x{image.height}{turned}."
    fix = Fix("Save the label at its image's size. If you resize it, use nearest-neighbour, so that no class changes.")
    return Fault(Code.SIZE_MISMATCH, Severity.ERROR, message, fix)


def _read_header(name: str, sample: Sample, source: Source, checked: CheckedFile) -> Header:
    if sample.data is not None:
        checked.path = sample.label_file or name
        return header_of_bytes(sample.data)
    checked.path = source.paths.as_written(name)
    try:
        return header_of_file(checked.path)
    except FileNotFoundError:
        checked.found = source.paths.search(name) if "/" in name or "\\" in name else None
        if checked.found is None:
            raise
    checked.path = checked.found.path
    return header_of_file(checked.path)


def _check_header(header: Header, sample: Sample, checked: CheckedFile) -> None:
    faults, pixels = checked.faults, header.height * header.width
    if pixels > MAX_PIXELS and MAX_PIXELS_VARIABLE not in os.environ:
        message = f"Its header says {header.width}x{header.height}, and OpenCV refuses more than 2^30 pixels."
        faults.append(Fault(Code.INPUT_TOO_LARGE, Severity.ERROR, message, bytes=3 * pixels))
        return
    checked.header = header
    if header.truncated:
        faults.append(_CUT_AND_DECODED if header.decodable else _CUT_AND_REFUSED)
    elif not header.decodable:
        faults.append(Fault(Code.UNREADABLE_IMAGE, Severity.ERROR, header.note or "", _KEEP_THE_FILE))
    elif header.note:
        faults.append(
            Fault(Code.UNSUPPORTED, Severity.INFO, header.note, Fix("None, if the trainer loads it rightly."))
        )
    if sample.declared and sample.declared != header[:2]:
        turned = " after its EXIF rotation" if header.rotated else ""
        message = (
            f"The labels say {sample.declared[1]}x{sample.declared[0]}, but the file is "
            f"{header.width}x{header.height}{turned}, so its boxes and masks may not line up with it."
        )
        faults.append(Fault(Code.SIZE_MISMATCH, Severity.WARNING, message))
