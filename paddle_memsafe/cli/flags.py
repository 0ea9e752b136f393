"""Flags that several commands share."""

from __future__ import annotations

import argparse

__all__ = ["add_encoding", "add_outputs", "add_script"]


def add_encoding(parser: argparse.ArgumentParser, of_what: str) -> None:
    parser.add_argument("--encoding", metavar="NAME", help=f"of {of_what}, such as gbk; by default, detected")


def add_outputs(parser: argparse.ArgumentParser) -> None:
    """`--json` and `--html`, which `output.emit` reads."""
    parser.add_argument("--json", metavar="PATH", help="write every finding as JSON; - is standard output")
    parser.add_argument("--html", metavar="PATH", help="write a self-contained page")


def add_script(parser: argparse.ArgumentParser) -> None:
    """The script to run and its settings, which `scripts.script_command` reads."""
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, such as paste=chunk"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module, as in python -m")
    parser.add_argument(
        "script",
        metavar="SCRIPT [ARG]...",
        nargs=argparse.REMAINDER,
        help="a Python script or an installed command such as paddleocr, and its arguments",
    )
