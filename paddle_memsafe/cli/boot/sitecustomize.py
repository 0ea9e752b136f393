"""Runs the `sitecustomize` that this file hides, if there is one, then enables paddle_memsafe as Python starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        _run_hidden_sitecustomize()
    finally:  # Python reports an error in that module and goes on, so the script must still be protected
        _enable(here)


def _run_hidden_sitecustomize() -> None:
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


def _enable(here: str) -> None:
    if os.environ.get("PADDLE_MEMSAFE_PREFIX") != sys.prefix:  # the script started some other Python
        return
    if importlib.util.find_spec("paddle_memsafe") is None:  # run from a checkout that is not installed
        sys.path.append(os.path.normpath(os.path.join(here, "..", "..", "..")))
    importlib.import_module("paddle_memsafe.cli.startup").start()


if __name__ == "sitecustomize":
    _start()
