"""What each version of OpenCV can decode, and which version is installed. `cv2` itself is never imported.

The versions were measured on the Linux wheels of opencv-python-headless 4.5.5 to 5.1, by tests/scan/test_headers.py.
A later version is taken to behave as the last one measured.
"""

from __future__ import annotations

import functools
import re
import sys
from contextlib import suppress
from dataclasses import dataclass

Version = tuple[int, int]

MAX_PIXELS = 1 << 30
MAX_PIXELS_VARIABLE = "OPENCV_IO_MAX_IMAGE_PIXELS"
TOO_MANY_PIXELS = f"OpenCV refuses an image of more than {MAX_PIXELS:,} pixels unless {MAX_PIXELS_VARIABLE} is raised."

_OLDEST_MEASURED = (4, 5)
_PACKAGES = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")


@functools.cache
def installed_versions() -> tuple[Version, ...]:
    """Usually one. The four packages overwrite each other's `cv2`, so with several it is unknown which one runs."""
    from importlib import metadata  # slow to import, and ordinary images never need it

    versions = set()
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            if match := re.match(r"(\d+)\.(\d+)", metadata.version(package) or ""):
                versions.add((int(match[1]), int(match[2])))
    return tuple(sorted(versions))


@dataclass(frozen=True)
class Ability:
    """Something that OpenCV may be able to do. This base class is for what cannot be told from a header."""

    action: str
    """Completes "OpenCV can ...", such as "read AVIF"."""

    def available(self) -> bool | None:
        """Whether the installed OpenCV has it; None if that is unknown."""
        return None

    def doubt(self) -> str:
        """The sentence for when `available` is None."""
        return f"It is not known whether OpenCV can {self.action}; try cv2.imdecode on this file."

    def refusal(self) -> str:
        """The sentences for when `available` is False."""
        return f"OpenCV cannot {self.action} as the trainers call it. Convert the image to an 8-bit PNG or a JPEG."


class Never(Ability):
    """What no measured version can do."""

    def available(self) -> bool:
        return False


@dataclass(frozen=True)
class InVersions(Ability):
    """What the versions from `since` up to, but not including, `before` can do."""

    since: Version = _OLDEST_MEASURED
    before: Version | None = None
    optional_codec: bool = False
    """It needs a library that the wheels for other systems than Linux may be built without."""

    def available(self) -> bool | None:
        answers = {self._in_version(version) for version in installed_versions()}
        return answers.pop() if len(answers) == 1 else None

    def doubt(self) -> str:
        versions = f"before {_text(self.before)}" if self.before else f"{_text(self.since)} and later"
        system = " on Linux" if self.optional_codec else ""
        return f"OpenCV {versions} can {self.action}{system}, and {_installed_text()}."

    def refusal(self) -> str:
        package = f"opencv-python<{_text(self.before)}" if self.before else f"opencv-python>={_text(self.since)}"
        return (
            f"The installed OpenCV ({' or '.join(map(_text, installed_versions()))}) cannot {self.action}. "
            f"Convert the image to PNG or JPEG, or install {package} if your trainer allows it."
        )

    def _in_version(self, version: Version) -> bool | None:
        if version < _OLDEST_MEASURED or (self.optional_codec and version >= self.since and sys.platform != "linux"):
            return None
        return version >= self.since and (self.before is None or version < self.before)


def _text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _installed_text() -> str:
    versions = installed_versions()
    if not versions:
        return "no OpenCV package was found here"
    return f"it is not known what the installed one ({' or '.join(map(_text, versions))}) does"
