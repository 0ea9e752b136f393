"""Switches the toolkit on in a child Python as it starts, through a `sitecustomize` module on its `PYTHONPATH`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["inherited_keywords", "protected_environment"]

_BOOT_FOLDER = str(Path(__file__).absolute().parents[1] / "cli" / "boot")
_KEYWORDS_VARIABLE = "PADDLE_MEMSAFE_KEYWORDS"


def protected_environment(environment: Mapping[str, str], keywords: Mapping[str, Any]) -> dict[str, str]:
    """A copy of `environment` in which this Python calls `enable(**keywords)` before its script starts."""
    search_path = environment.get("PYTHONPATH", "")
    if search_path.split(os.pathsep)[0] != _BOOT_FOLDER:
        search_path = os.pathsep.join(filter(None, [_BOOT_FOLDER, search_path]))
    return {
        **environment,
        "PYTHONPATH": search_path,
        "PADDLE_MEMSAFE_PREFIX": sys.prefix,
        _KEYWORDS_VARIABLE: json.dumps(dict(keywords), default=str),
    }


def inherited_keywords() -> dict[str, Any]:
    """In the child, the keywords that its parent gave to `protected_environment`."""
    return dict(json.loads(os.environ.get(_KEYWORDS_VARIABLE, "{}")))
