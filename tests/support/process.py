"""Runs a Python child in a process group of its own, optionally under a memory cap."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .simcard import with_card

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
CLI = ["-m", "paddle_memsafe"]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "PYTHONWARNINGS": "ignore",
    "PYTHONPATH": os.pathsep.join([str(SUPPORT), str(ROOT)]),
    "COLUMNS": "200",
}


@dataclass
class Finished:
    status: int
    out: str
    err: str
    peak_rss: int

    @property
    def result(self):
        """What the child printed after `RESULT`, as JSON."""
        assert self.status == 0, self.out[-2000:] + self.err[-5000:]
        return json.loads(self.out.rsplit("RESULT ", 1)[1].splitlines()[0])

    @property
    def said(self):
        """The toolkit's own log lines."""
        return [line[line.index("[memsafe]") :] for line in self.err.splitlines() if "[memsafe]" in line]


# Forking from a large parent would count the parent's pages in the child's peak, so a small one measures it.
_MEASURE = """
import os, resource, subprocess, sys
cap, peak_file, *command = sys.argv[1:]
if int(cap):
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
status = subprocess.call(command)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
open(peak_file, "w").write(f"{status} {peak}")
"""


def python(*args, cwd=None, cap=0, card=0, env=None, stdin=b"", timeout=600):
    """Run `python ARGS` to its end. `cap` is RLIMIT_DATA, and `card` the size of a simulated card (or a list), in bytes."""
    env = {**os.environ, **ENVIRONMENT, **(env or {})}
    with tempfile.TemporaryDirectory() as scratch:
        out, err, peak = (Path(scratch, name) for name in ("out", "err", "peak"))
        command = [sys.executable, "-S", "-c", _MEASURE, cap, peak, sys.executable, *args]
        with out.open("wb") as out_file, err.open("wb") as err_file:
            child = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env=with_card(env, card) if card else env,
                stdin=subprocess.PIPE,
                stdout=out_file,
                stderr=err_file,
                start_new_session=True,
            )
        timer = threading.Timer(timeout, os.killpg, (child.pid, signal.SIGKILL))
        timer.start()
        try:
            child.communicate(stdin)
        finally:
            timer.cancel()
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        status, peak_rss = map(int, peak.read_text().split()) if peak.exists() else (child.returncode, 0)
        return Finished(status, out.read_text(errors="replace"), err.read_text(errors="replace"), peak_rss)
