"""The `paddle-memsafe` command. Each subcommand imports its work when it runs, so `--help` is instant."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import MemSafeError, printable

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MemSafeError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="paddle-memsafe",
        description="Predict, prevent and explain out-of-memory failures in PaddleDetection and PaddleOCR.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=f"Example: paddle-memsafe {example}")

    scan = command("scan", "predict which samples will fail, before a run", "scan -c model.yml --budget 16GiB")
    scan.add_argument("-c", "--config", help="a PaddleDetection or PaddleOCR config")
    scan.add_argument("-o", "--opt", nargs="*", action="append", metavar="K=V", help="override the config")
    scan.add_argument("--images", metavar="DIR", help="scan this folder, with no config")
    scan.add_argument("--labels", metavar="PATH", help="its label file, or a folder of VOC, ICDAR or LabelMe files")
    scan.add_argument("--budget", metavar="SIZE", help="such as 12GiB or 80%%; by default, what the device has free")
    scan.add_argument("--device", choices=["gpu", "cpu"], help="by default, the config's")
    scan.add_argument("--split", choices=["train", "eval", "all"], default="all")

    run = command("run", "run a Python script, protected and supervised", "run tools/train.py -c model.yml --eval")
    run.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, such as paste=chunk")
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module, as in python -m")
    run.add_argument("script", metavar="SCRIPT [ARG]...", nargs=argparse.REMAINDER, help="the script and its arguments")

    report = command("report", "summarise a recorded run", "report output/memsafe --html report.html")
    report.add_argument("log_dir", metavar="LOG_DIR", help="a folder of records (its newest run), or one record")

    explain = command("explain", "diagnose the text log of a run that has died", "explain output/train.log")
    explain.add_argument("log_file", metavar="LOG_FILE", help="- is standard input")

    examples = command("configs", "write the example configs into a folder", "configs configs/")
    examples.add_argument("folder", metavar="DIR")

    mend = command("mend", "write a copy of a label file without its bad samples", "mend --images img --labels val.txt")
    mend.add_argument("--images", metavar="DIR", required=True)
    mend.add_argument("--labels", metavar="FILE", required=True, help="left unchanged; the copy is NAME.mended.EXT")
    mend.add_argument("--max-boxes", metavar="N", type=int, help="also leave out images with more boxes than this")
    mend.add_argument("--delimiter", default="\t", help="between path and text, if not a tab")

    mend.add_argument("--polygons", choices=["required", "ignored"], help="whether the model reads COCO's segmentation")
    mend.add_argument("--renumber-ids", action="store_true", help="replace COCO ids that the trainer cannot use")

    for text_reader, what in ((scan, "the label files"), (mend, "the label file"), (explain, "the log")):
        text_reader.add_argument("--encoding", metavar="NAME", help=f"of {what}, such as gbk; by default, detected")
    for reader in (scan, report, explain):
        reader.add_argument("--json", metavar="PATH", help="write every finding as JSON; - is standard output")
        reader.add_argument("--html", metavar="PATH", help="write a self-contained page")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status; 2 means that it could not do the job."""
    try:
        parser = _parser()
        args, other_words = parser.parse_known_args(argv)
        if other_words and args.command != "scan":  # which also takes the trainer's own flags
            parser.error(f"unrecognized arguments: {' '.join(other_words)}")
        args.other_words = other_words
        return int(importlib.import_module(f".{args.command}", __name__).main(args))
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
