"""PaddleX's real runners, which start the trainers. The rest of PaddleX needs more than is installed, and is left out."""

import importlib.util
import logging
import sys
import types
from pathlib import Path


def _package_without_its_init(name):
    """Its modules can be imported, but its `__init__.py` does not run."""
    package = sys.modules[name] = types.ModuleType(name)
    package.__path__ = [str(_FOLDER.joinpath(*name.split(".")[1:]))]


_FOLDER = Path(importlib.util.find_spec("paddlex").origin).parent
sys.modules["colorlog"] = types.SimpleNamespace(ColoredFormatter=logging.Formatter)
_package_without_its_init("paddlex")


def runner(task, name, checkout):
    """For example `runner("PaddleOCR_api.text_det", "TextDetRunner", folder)`."""
    importlib.import_module("paddlex.repo_apis")
    for package in ("base", task.partition(".")[0], task):
        _package_without_its_init(f"paddlex.repo_apis.{package}")
    base = importlib.import_module("paddlex.repo_apis.base.runner")
    sys.modules["paddlex.repo_apis.base"].BaseRunner = base.BaseRunner
    return getattr(importlib.import_module(f"paddlex.repo_apis.{task}.runner"), name)(str(checkout))
