"""`paddle-memsafe mend`."""

from __future__ import annotations

import argparse

from ..errors import MemSafeError, printable
from ..scan.labels import LabelFormat, PolygonUse, Source
from ..scan.mend import mend
from ..sizes import counted
from .progress import progress_display


def main(args: argparse.Namespace) -> int:
    if not args.delimiter:
        raise MemSafeError("--delimiter cannot be empty")
    polygons = PolygonUse[args.polygons.upper()] if args.polygons else PolygonUse.UNKNOWN
    source = Source(LabelFormat.NONE, args.images, args.labels, args.delimiter, args.encoding, polygons)
    with progress_display("Checking") as progress:
        changes = mend(source, args.max_boxes, args.renumber_ids, progress)

    lines = [f"Read {args.labels} as {changes.encoding}."]
    if changes.encoding != "utf-8":
        lines[0] += " The copy is UTF-8. If the text below is garbled, delete the copy and give --encoding."
        lines += [f"  {excerpt}" for excerpt in changes.converted]
    lines += [f"left out {reason}" for reason in changes.left_out.values()]
    lines += changes.cures
    lines += [f"{edit} ({counted(count, 'time')})" for edit, count in changes.edits.items()]
    lines.append(
        f"Wrote {changes.target}, without {counted(len(changes.left_out), 'sample')}. {args.labels} is unchanged."
    )
    for line in lines:
        print(printable(line))
    return 0
