"""Build an environment under .venvs/ with only Python and pip, then run a task in it.

python scripts/bootstrap.py test [--paddle 2.6|2.5] [PYTEST ARG]...
python scripts/bootstrap.py test --torch tests/torch
python scripts/bootstrap.py demo
python scripts/bootstrap.py lint
python scripts/bootstrap.py bench NAME
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "requirements"
# For each Paddle release: its distribution, and the newest Python that it has a build for.
PADDLES = {
    "3.3": ("paddlepaddle", (3, 13)),
    "2.6": ("paddlepaddle", (3, 12)),
    "2.5": ("paddlepaddle-gpu", (3, 11)),
}
MAIN_PADDLE = "3.3"


def installs(name: str, folder: Path) -> list:
    """The arguments of each `pip install` that builds an environment."""
    if name == "torch":
        return [
            ["-r", REQUIREMENTS / "torch.txt", "-e", ROOT],
            ["--no-deps", "mmocr==1.0.1", "mmdet==3.1.0"],
            ["--no-deps", "--target", folder / "mmocr-0", "mmocr==0.6.3"],
        ]
    release = name.removeprefix("paddle-")
    constraints = ["-c", REQUIREMENTS / f"constraints-{release}.txt"]
    return [
        [*constraints, PADDLES[release][0], "-r", REQUIREMENTS / "dev.txt", "-e", ROOT],
        [*constraints, "--no-deps", "-r", REQUIREMENTS / "trainers.txt"],
        ["--no-deps", "--target", folder / "paddleocr-3", "paddleocr==3.7.0"],  # beside 2.10, for the service's test
    ]


def environment(name: str) -> str:
    """The environment's Python. It is built again when the requirements change."""
    folder = ROOT / ".venvs" / name
    python = str(folder / ("Scripts" if os.name == "nt" else "bin") / "python")
    inputs = b"".join(path.read_bytes() for path in [ROOT / "pyproject.toml", *sorted(REQUIREMENTS.iterdir())])
    digest = hashlib.sha256(inputs + sys.version.encode() + bytes(ROOT)).hexdigest()
    stamp = folder / "built-from"
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Installing the framework and its trainers into {folder.relative_to(ROOT)} ...", flush=True)
        venv.create(folder, clear=True, with_pip=True)
        # Compiling every module takes half of an install. Only the main environment runs enough tests to repay it.
        options = ["--quiet"] if name == f"paddle-{MAIN_PADDLE}" else ["--quiet", "--no-compile"]
        for arguments in installs(name, folder):
            subprocess.run([python, "-m", "pip", "install", *options, *map(str, arguments)], check=True)
        stamp.write_text(digest)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["test", "demo", "lint", "bench", "install"])
    parser.add_argument("--paddle", choices=PADDLES, default=MAIN_PADDLE)
    parser.add_argument("--torch", action="store_true", help="use PyTorch and OpenMMLab in place of Paddle")
    args, rest = parser.parse_known_args()
    _, newest = PADDLES[args.paddle]
    if not (3, 9) <= sys.version_info[:2] <= newest:
        parser.error(f"Paddle {args.paddle} has no build for this Python; use 3.9 to 3.{newest[1]}")
    commands = {
        "test": [
            ["compileall", "-q", "paddle_memsafe"],  # once, in place of once in each of the tests' many subprocesses
            ["pytest", "-q", "-n", "2", "--dist", "worksteal", *rest],
        ],
        "demo": [["scripts.demo", *rest]],
        "lint": [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]],
        "bench": [[f"benchmarks.{name}", *rest[1:]] for name in rest[:1]],
        "install": [],
    }[args.task]
    # Let Python cache the modules that pip left uncompiled, or each of the tests' subprocesses compiles them again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    try:
        python = environment("torch" if args.torch else f"paddle-{args.paddle}")
        for command in commands:
            subprocess.run([python, "-m", *command], cwd=ROOT, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main())
