"""What the last readings of a process that died say about memory, and what they cannot say."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..sizes import format_bytes, parse_bytes
from ..terms import Series

__all__ = ["describe_sizes", "described_sizes", "was_nearly_full"]

_NEARLY_FULL = 0.9
_SIZE = r"([0-9]{1,6}(?:\.[0-9]{1,3})? [KMGT]iB)"
_LIMITS = (
    (Series.HOST_USED, Series.HOST_LIMIT, "The host was using {} of {}."),
    (Series.HIGH_USED, Series.HIGH_LIMIT, "The container was using {} of its memory.high of {}."),
    (Series.COMMIT_USED, Series.COMMIT_LIMIT, "Windows had committed {} of its limit of {}."),
)


def describe_sizes(memory: Mapping[Series, int]) -> list[str]:
    """A sentence for the process, and one for each limit."""
    sentences = []
    if Series.RSS in memory:
        workers = f", and its workers {format_bytes(memory[Series.WORKERS])}" if memory.get(Series.WORKERS) else ""
        sentences.append(f"It last held {format_bytes(memory[Series.RSS])}{workers}.")
    for used, limit, sentence in _LIMITS:
        if used in memory and limit in memory:
            sentences.append(sentence.format(format_bytes(memory[used]), format_bytes(memory[limit])))
    return sentences


def described_sizes(text: str) -> dict[Series, int]:
    """The reverse of `describe_sizes`, for a log that holds the words of `run`."""
    memory: dict[Series, int] = {}
    for *all_series, sentence in ((Series.RSS, "It last held {}"), *_LIMITS):
        if match := re.search(re.escape(sentence).replace(r"\{\}", _SIZE), text):
            memory.update(zip(map(Series, all_series), map(parse_bytes, match.groups())))
    return memory


def was_nearly_full(memory: Mapping[Series, int]) -> bool | None:
    """None if no limit was recorded. On Windows only the commit limit counts, since full RAM just slows a process."""
    pairs = [(used, limit) for used, limit, _ in _LIMITS if used in memory and limit in memory]
    if (Series.COMMIT_USED, Series.COMMIT_LIMIT) in pairs:
        pairs = [(Series.COMMIT_USED, Series.COMMIT_LIMIT)]
    return any(memory[used] >= _NEARLY_FULL * memory[limit] for used, limit in pairs) if pairs else None
