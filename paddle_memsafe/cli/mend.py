"""`paddle-memsafe mend`."""

from __future__ import annotations

import argparse

from ..errors import printable
from ..scan.mend import mend


def main(args: argparse.Namespace) -> int:
    target, dropped = mend(args.images, args.labels, args.max_boxes, args.delimiter)
    for reason in dropped.values():
        print(printable(f"left out {reason}"))
    print(printable(f"Wrote {target}, without {len(dropped):,} sample(s). {args.labels} is unchanged."))
    return 0
