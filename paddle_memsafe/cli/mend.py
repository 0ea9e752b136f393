"""`paddle-memsafe mend`."""

from __future__ import annotations

import argparse
import sys

from ..errors import MemSafeError
from ..log import printable
from ..sizes import counted
from .flags import add_encoding

SUMMARY = "write a copy of a label file without its bad samples"
EXAMPLE = "mend --images img --labels val.txt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", required=True)
    parser.add_argument("--labels", metavar="FILE", required=True, help="left unchanged; the copy is NAME.mended.EXT")
    parser.add_argument("--max-boxes", metavar="N", type=int, help="also leave out images with more boxes than this")
    parser.add_argument("--delimiter", default="\t", help="between path and text, if not a tab")
    parser.add_argument(
        "--polygons", choices=["required", "ignored"], help="whether the model reads COCO's segmentation"
    )
    parser.add_argument("--renumber-ids", action="store_true", help="replace COCO ids that the trainer cannot use")
    add_encoding(parser, "the label file")


def main(args: argparse.Namespace) -> int:
    from ..scan.labels import LabelFormat, PolygonUse, Source
    from ..scan.mend import mend
    from .progress import progress_display

    if not args.delimiter:
        raise MemSafeError("--delimiter cannot be empty")
    polygons = PolygonUse[args.polygons.upper()] if args.polygons else PolygonUse.UNKNOWN
    source = Source(LabelFormat.NONE, args.images, args.labels, args.delimiter, args.encoding, polygons=polygons)
    with progress_display("Checking") as progress:
        changes = mend(source, args.max_boxes, args.renumber_ids, progress)

    lines = [f"Read {args.labels} as {changes.encoding}."]
    if changes.encoding != "utf-8":
        lines[0] += " The copy is UTF-8. If the text below is garbled, delete the copy and give --encoding."
        lines += [f"  {excerpt}" for excerpt in changes.converted]
    lines += [f"left out {reason}" for reason in changes.left_out.values()]
    if changes.doubtful:
        lines.append(f"kept {counted(changes.doubtful, 'sample')} not shown to be bad, such as {changes.first_doubt}")
    lines += changes.cures
    lines += [f"{edit} ({counted(count, 'time')})" for edit, count in changes.edits.items()]
    lines.append(
        f"Wrote {changes.target}, without {counted(len(changes.left_out), 'sample')}. {args.labels} is unchanged."
    )
    for line in lines:
        # The output's encoding may lack the labels' characters, as that of a pipe on Windows does.
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
    return 0
