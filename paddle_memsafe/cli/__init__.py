"""The `paddle-memsafe` command.

Each subcommand is a module with `SUMMARY`, `EXAMPLE`, `add_arguments` and `main`. It imports its work inside `main`,
so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import MemSafeError
from ..log import printable
from . import configs, dry_run, explain, mend, report, run, scan

__all__ = ["main"]

_COMMANDS = {
    "scan": scan,
    "dry-run": dry_run,
    "run": run,
    "report": report,
    "explain": explain,
    "configs": configs,
    "mend": mend,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MemSafeError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="paddle-memsafe",
        description="Predict, prevent and explain out-of-memory failures in PaddleDetection, PaddleOCR, PaddleSeg "
        "and PaddleX.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        example = f"Example: paddle-memsafe {module.EXAMPLE}"
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, epilog=example)
        module.add_arguments(command)
    return parser


def _hint_for(args: argparse.Namespace, unknown_flag: str) -> str:
    if args.command == "run" and unknown_flag == "--budget":
        return "; use --set budget=SIZE"
    if hasattr(args, "script"):
        return f"; a script's flags go after its name, as in: paddle-memsafe {_COMMANDS[args.command].EXAMPLE}"
    return ""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status; 2 means that it could not do the job."""
    try:
        parser = _parser()
        args, other_words = parser.parse_known_args(argv)
        if other_words and not getattr(args, "takes_other_words", False):
            hint = _hint_for(args, other_words[0].partition("=")[0])
            words = " ".join(other_words)
            raise MemSafeError(f"unrecognized arguments: {words}{hint} (see paddle-memsafe {args.command} --help)")
        args.other_words = other_words
        return int(_COMMANDS[args.command].main(args))
    except MemSafeError as error:
        print(f"paddle-memsafe: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # status 1 would be taken for a finding
        traceback.print_exc()
        print(f"paddle-memsafe: internal error: {printable(repr(error))}. Please report it.", file=sys.stderr)
        return 2
