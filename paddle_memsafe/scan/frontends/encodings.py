"""The finding for a config file that its trainer cannot decode."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from ...shell import own_shell
from ...terms import Code, Severity
from ..code_page import code_page, in_utf8_mode
from ..config import Config
from ..spec import Fix, ScanSpec

__all__ = ["check_config_encodings", "check_locale_encodings"]

_COMMENT = re.compile(r"(?<!\S)#.*")


def check_config_encodings(config: Config, spec: ScanSpec, readable: Collection[str]) -> None:
    for path, encoding in config.encodings.items():
        if encoding not in readable:
            _add_finding(spec, path, encoding, own_shell().recode(str(path), encoding))


def check_locale_encodings(config: Config, spec: ScanSpec) -> None:
    """For a trainer that opens its config in the system's encoding. On Windows that is a code page, such as GBK."""
    if not own_shell().is_on_windows:
        check_config_encodings(config, spec, readable=["utf-8"])
        return
    in_utf8 = in_utf8_mode(spec.command).line([], spec.is_protected)
    for path, encoding in config.encodings.items():
        if not _reads_the_same(path.read_bytes(), encoding, code_page(spec.command) or "utf-8"):
            recoded = own_shell().one_after_another(own_shell().recode(str(path), encoding), in_utf8)
            _add_finding(spec, path, encoding, in_utf8 if encoding == "utf-8" else recoded)


def _reads_the_same(content: bytes, encoding: str, other: str) -> bool:
    """A comment may be garbled, as long as it can be decoded."""
    try:
        return _COMMENT.sub("", content.decode(other)) == _COMMENT.sub("", content.decode(encoding))
    except UnicodeDecodeError:
        return False


def _add_finding(spec: ScanSpec, path: Path, encoding: str, fix: str) -> None:
    system = "this Windows" if own_shell().is_on_windows else "Linux"
    message = f"This config seems to be saved as {encoding}, which {spec.trainer} cannot read on {system}."
    spec.add_finding(Code.BAD_CONFIG, Severity.WARNING, message, Fix(fix), str(path))
