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

from ..errors import MemSafeError
from ..integrations import enable
from ..integrations.state import SET_VARIABLE
from ..settings import Settings, parse_assignments

__all__ = ["boot", "main"]


def main(args: argparse.Namespace) -> int:
    # Imported here because the script's own process imports this module too, and must not load NumPy early.
    from ..monitor.board import Board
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
    environment = {
        **os.environ,
        SET_VARIABLE: json.dumps(settings),
        "PADDLE_MEMSAFE_PREFIX": sys.prefix,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).with_name("boot")), os.getenv("PYTHONPATH")])),
    }
    child = Supervisor([sys.executable, *(["-m"] if args.module else []), *words], environment)
    if chosen.enable and chosen.monitor:
        view = OutsideView(child.pid, words, chosen.log_dir, board, gauges)
        status = child.wait(view.tick)
        view.finish(status, child.killed_by, child.asked_to_stop)
    else:
        status = child.wait()
    board.remove()
    child.pass_on_ctrl_c()
    return status


def boot() -> None:
    """Called as the script's interpreter starts."""
    enable()
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, MemSafeError):
            print(f"paddle-memsafe: error: {error}", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = excepthook
