"""Scan the evaluation data before a run: `paddle-memsafe scan --split eval`, also from a checkout that is not installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from paddle_memsafe.cli import main

    sys.exit(main(["scan", "--split", "eval", *sys.argv[1:]]))
