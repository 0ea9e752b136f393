"""Runs the deployment page's service under gunicorn, on loopback, in an imitated container."""

import io
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from .ocr_project import sparse_text_page
from .process import ENVIRONMENT, ROOT

PADDLEOCR_3 = Path(sys.prefix, "paddleocr-3")
_ONE_THREAD_AT_A_TIME = """
import threading
def in_turn(path, stock=ocr.predict_iter, lock=threading.Lock()):
    with lock:
        return list(stock(path))
ocr.predict_iter = in_turn
"""


def documented_app(page="deployment.md"):
    snippets = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)
    return next(snippet for snippet in snippets if "FastAPI" in snippet)


def without_the_toolkit(app):
    """It gets a lock, since stock gives one thread the text of another thread's page."""
    lines = [line for line in app.splitlines() if not line.startswith(("paddle_memsafe.", "prometheus_client."))]
    return "\n".join(lines) + _ONE_THREAD_AT_A_TIME


def png_of_text(size, lines=2, seed=0):
    file = io.BytesIO()
    sparse_text_page(size, lines, seed).save(file, "PNG", compress_level=1)
    return file.getvalue()


def blank_png(side):
    """One bit a pixel, so the file is tiny."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), (b"\0" + b"\xff" * (side // 8)) * side
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def anonymous_memory(pids):
    """What a container counts and cannot drop."""
    total = 0
    for pid in pids:
        with suppress(OSError, TypeError):
            total += int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    return total


@dataclass
class Server:
    folder: Path
    port: int
    master: subprocess.Popen

    def request(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, f"http://127.0.0.1:{self.port}{path}", timeout=900, **options)

    def post(self, upload):
        return self.request("POST", "/ocr", data=upload, headers={"Content-Type": "application/octet-stream"})

    @property
    def workers(self):
        """Those that have loaded their models."""
        return [int(path.name) for path in (self.folder / "ready").iterdir() if psutil.pid_exists(int(path.name))]

    @property
    def memory(self):
        return anonymous_memory([self.master.pid, *(int(path.name) for path in (self.folder / "started").iterdir())])

    def wait_for_workers(self, count):
        deadline = time.monotonic() + 600
        while len(self.workers) < count:
            assert self.master.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()[-5000:]
            time.sleep(0.1)


@contextmanager
def serving(folder, app, workers, limit):
    """Nothing enforces `limit`. The workers only read it, and their summed memory, as a container's."""
    for name in ("ready", "started", "cgroup"):
        (folder / name).mkdir(parents=True)
    (folder / "cgroup/memory.max").write_text(str(limit))
    (folder / "app.py").write_text(app)
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": os.pathsep.join([str(PADDLEOCR_3), str(ROOT)])}
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        words = f"app:app --workers {workers} --worker-class uvicorn.workers.UvicornWorker --timeout 300"
        words += f" --bind fd://{listener.fileno()} --config python:tests.support.service_hooks"
        master = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *words.split()],
            cwd=folder,
            env={**environment, "HOME": str(folder)},
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            server = Server(folder, listener.getsockname()[1], master)
            server.wait_for_workers(workers)
            yield server
        finally:
            with suppress(subprocess.TimeoutExpired):
                master.terminate()
                master.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(master.pid, signal.SIGKILL)
