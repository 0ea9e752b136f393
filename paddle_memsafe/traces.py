"""Where a failure happened. A live error and a log both give this, so the rules that read it are the same."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

__all__ = ["Frame", "Trace"]


class Frame(NamedTuple):
    """What is not known is an empty string."""

    file: str
    """With forward slashes."""
    function: str = ""
    code: str = ""
    """Its line of source. In a log, all the text up to the next frame."""
    own_module: str = ""
    """If the frame is the toolkit's, its module, such as `guards.oversize`."""

    def __str__(self) -> str:
        return f"{self.file} in {self.function}\n{self.code}" if self.function else f"{self.file}\n{self.code}"


@dataclass(frozen=True)
class Trace:
    frames: tuple[Frame, ...] = ()
    """In the order of a printed traceback."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.frames))

    def has(self, file: str = "", function: str = "") -> bool:
        """Whether one frame fits both patterns. `file` is sought anywhere in the path, and `function` at the start."""
        return any(re.search(file, frame.file) and re.match(function, frame.function) for frame in self.frames)

    def mentions(self, pattern: str) -> bool:
        """Whether a frame's path, function or source fits the pattern."""
        return any(re.search(pattern, str(frame)) for frame in self.frames)

    def since(self, file: str) -> Trace:
        """From the first frame in that file on. All of them, if there is none."""
        start = next((index for index, frame in enumerate(self.frames) if frame.file.endswith(file)), 0)
        return Trace(self.frames[start:])

    def own_frames(self, *modules: str) -> list[Frame]:
        """The toolkit's frames in these modules or packages."""
        prefixes = tuple(f"{module}." for module in modules)
        return [frame for frame in self.frames if f"{frame.own_module}.".startswith(prefixes)]
