"""The finding for a config file that its trainer cannot decode."""

from __future__ import annotations

import shlex
from collections.abc import Collection

from ...terms import Code, Severity
from ..config import Config
from ..spec import Fix, ScanSpec

__all__ = ["check_config_encodings"]

_ICONV_NAMES = {"utf-16-le": "utf-16le", "utf-16-be": "utf-16be"}


def check_config_encodings(config: Config, spec: ScanSpec, readable: Collection[str]) -> None:
    for path, encoding in config.encodings.items():
        if encoding not in readable:
            name, copy = shlex.quote(str(path)), shlex.quote(f"{path}.utf8")
            fix = f"iconv -f {_ICONV_NAMES.get(encoding, encoding)} -t utf-8 {name} > {copy} && mv {copy} {name}"
            message = f"This config seems to be saved as {encoding}, which {spec.trainer} cannot read on Linux."
            spec.add_finding(Code.BAD_CONFIG, Severity.WARNING, message, Fix(fix), str(path))
