"""`paddle-memsafe explain`."""

from __future__ import annotations

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

from ..errors import MemSafeError
from ..log import printable
from .flags import add_encoding, add_outputs

SUMMARY = "diagnose the text log of a run that has died"
EXAMPLE = "explain output/train.log"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log_file", metavar="LOG_FILE", help="- is standard input")
    add_encoding(parser, "the log")
    add_outputs(parser)


def main(args: argparse.Namespace) -> int:
    from ..diagnose.logs import diagnose_log
    from ..diagnose.logtext import skim
    from ..diagnose.runs import logged_record
    from ..report.logs import log_page
    from .output import emit

    piped = args.log_file == "-"
    name = "standard input" if piped else args.log_file
    try:
        with nullcontext(sys.stdin.buffer) if piped else open(name, "rb") as stream:
            digest = skim(stream, args.encoding)
    except OSError as error:
        hint = "; for a folder of records, use paddle-memsafe report" if Path(name).is_dir() else ""
        raise MemSafeError(f"{name}: {error.strerror}{hint}") from None
    except UnicodeError as error:  # UTF-16 or UTF-32 that was named without its byte order
        raise MemSafeError(f"{name}: {error}; give another --encoding, such as utf-16-le") from None
    if not digest.tail.strip():
        raise MemSafeError(f"{name} is empty")
    if '{"type":"' in digest.tail and name.endswith(".jsonl"):
        raise MemSafeError(f"{name} is a record, not a text log; use paddle-memsafe report")
    record = logged_record(digest.record_path, Path(args.log_file).parent) if digest.record_path else None
    findings = diagnose_log(digest, record)
    if not findings and digest.encoding is None:
        raise MemSafeError(f"{name} is a binary file, or text in an encoding that cannot be told; give --encoding")
    quoted = "".join(finding.message + finding.fix + str(finding.suspects or "") for finding in findings)
    is_sure = digest.encoding is not None and digest.encoding.sure
    if "\N{REPLACEMENT CHARACTER}" in quoted or not (is_sure or quoted.isascii()):
        doubt = f"the encoding of {name} is a guess. If a path in the fix is garbled, give --encoding"
        print(f"paddle-memsafe: warning: {printable(doubt)}", file=sys.stderr)
    return emit(log_page(name, digest, findings, record), args, [name, *([record.path] if record else [])])
