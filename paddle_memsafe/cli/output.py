"""Sends a page where `--json` and `--html` ask."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from ..errors import MemSafeError
from ..log import is_on_screen
from ..report import terminal
from ..report.page import Page
from ..terms import Severity

__all__ = ["emit"]


def emit(page: Page, args: argparse.Namespace, inputs: Iterable[str | Path] = ()) -> int:
    """Show and write `page`, never over one of `inputs`. Returns the exit status: 1 if it holds an error."""
    if args.json == args.html is not None:
        raise MemSafeError(f"--json and --html cannot both go to {args.json}")
    if "-" not in (args.json, args.html):
        terminal.show(page, Console(highlight=False), hides_secrets=not is_on_screen(sys.stdout))
    if args.json or args.html:
        page = page.masked()
    inputs = list(inputs)
    if args.json:
        _write(args.json, page.json_parts(), inputs)
    if args.html:
        from ..report.html import render

        _write(args.html, [render(page)], inputs)
    return int(page.severity == Severity.ERROR)


def _write(target: str, parts: Iterable[str], inputs: list[str | Path]) -> None:
    if target == "-":
        sys.stdout.writelines(parts)
        return
    path = Path(target)
    try:
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
            raise MemSafeError(f"{target} is an input of this command, so it is not overwritten")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(parts)
    except OSError as error:
        raise MemSafeError(f"cannot write {target}: {error.strerror}") from None
