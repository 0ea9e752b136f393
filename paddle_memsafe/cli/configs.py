"""`paddle-memsafe configs`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..errors import MemSafeError
from ..log import printable

SUMMARY = "write the example configs into a folder"
EXAMPLE = "configs configs/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")


def main(args: argparse.Namespace) -> int:
    for example in sorted(Path(__file__).parents[1].glob("examples/*.yml")):
        target = Path(args.folder, example.name)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                print(printable(f"Kept {target}, which is already there."))
            else:
                target.write_bytes(example.read_bytes())
                print(printable(f"Wrote {target}."))
        except OSError as error:
            raise MemSafeError(f"cannot write {target}: {error.strerror}") from None
    return 0
