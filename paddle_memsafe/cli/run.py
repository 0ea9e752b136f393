"""`paddle-memsafe run`.

The script runs as a plain `python SCRIPT`, so its `__main__`, `sys.argv` and tracebacks are its own. A
`sitecustomize` module on `PYTHONPATH` enables the toolkit in it, and in the ranks and workers that it starts.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from types import TracebackType

from ..diagnose.commands import RunCommand
from ..errors import MemSafeError
from ..integrations import enable, patching
from ..integrations.children import inherited_keywords, protected_environment
from ..integrations.state import SET_VARIABLE
from ..integrations.uncaught import watch_for_uncaught_errors
from ..monitor.board import Board
from ..monitor.command import command_environment, run_command
from ..settings import Settings, parse_assignments

__all__ = ["boot", "main"]

# A process that imports one of these runs code that the guards cover.
_GUARDED_MODULES = ("ppdet.modeling", "tools.program", "paddleocr.tools.program")


def main(args: argparse.Namespace) -> int:
    # Imported here because the script's own process imports this module too, and must not load NumPy early.
    from ..monitor.gauges import Gauges
    from ..monitor.outside import OutsideView
    from .supervisor import Supervisor

    settings = parse_assignments(args.set)
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise MemSafeError("run needs a script, as in: paddle-memsafe run tools/train.py -c model.yml")
    if not args.module and not (os.path.isfile(words[0]) or os.path.isfile(os.path.join(words[0], "__main__.py"))):
        hint = "; leave out 'python'" if Path(words[0]).name.startswith("python") else ""
        raise MemSafeError(f"no such script: {words[0]}{hint}")
    chosen = Settings.of(settings)
    board, gauges = Board.shared(fresh=True), Gauges()
    command = RunCommand(["-m", *words] if args.module else words, settings)
    environment = {
        **protected_environment(os.environ, keywords={}),
        **command_environment(command),
        SET_VARIABLE: json.dumps(settings),
    }
    child = Supervisor([sys.executable, *command.words], environment)
    if chosen.enable:
        view = OutsideView(child.pid, command, chosen, board, gauges)
        status = child.wait(view.tick)
        view.finish(status, child.killed_by, child.asked_to_stop)
    else:
        status = child.wait()
    board.remove()
    child.pass_on_ctrl_c()
    return status


def boot() -> None:
    """Called as the script's interpreter starts."""
    enable(**inherited_keywords())
    _shorten_own_errors()
    if run_command():
        watch_for_uncaught_errors()
        for module in _GUARDED_MODULES:
            patching.before_import(module, lambda: Board.shared().post("guarded"))


def _shorten_own_errors() -> None:
    """A bad setting is shown as one line, with no traceback."""
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, MemSafeError):
            print(f"paddle-memsafe: error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = excepthook
