"""The records of a service whose workers come and go."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest

from paddle_memsafe import enable
from paddle_memsafe.runtime.service import service
from tests.support.process import ENVIRONMENT, python
from tests.support.reports import as_json, lines, only

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork")

APP = """
import os, signal
import paddle_memsafe
from paddle_memsafe.runtime.service import service
from prometheus_client import generate_latest

paddle_memsafe.enable()

def answer(path):
    if path == "/metrics":
        return generate_latest(paddle_memsafe.metrics())
    service().note_file(path)
    with service().call():
        service().begin_step([1, 3, 32, 32])
        if path == "/fatal.png":
            os.kill(os.getpid(), signal.SIGKILL)
    return str(os.getpid()).encode()

def wsgi(environ, start):
    start("200 OK", [])
    return [answer(environ["PATH_INFO"])]

async def asgi(scope, receive, send):
    if scope["type"] == "http":
        body = answer(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})
"""


@posix_only
@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        ([], ["app:wsgi"]),
        (["-m", "paddle_memsafe", "run"], ["--preload", "-k", "uvicorn.workers.UvicornWorker", "app:asgi"]),
    ],
    ids=["enable", "run-preloaded"],
)
def test_gunicorn_loses_one_worker_and_recycles_others(tmp_path, launcher, options):
    for name in ("gunicorn", "uvicorn", "prometheus_client"):
        pytest.importorskip(name)
    (tmp_path / "app.py").write_text(APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, *launcher, "-m", "gunicorn", "-b", address, "-w", "2", "--max-requests", "4", *options]
    server = subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **ENVIRONMENT, "HOME": str(tmp_path)})

    def get(path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{address}{path}", timeout=60
        ) as reply:
            return reply.read().decode()

    def wait_for(text):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with suppress(OSError):
                if text in (page := get("/metrics")):
                    return page
            time.sleep(0.2)
        pytest.fail(f"the metrics never had {text}")

    try:
        wait_for("paddle_memsafe_workers")
        with suppress(OSError):
            get("/fatal.png")
        served = []
        while len(set(served)) < 3:
            with suppress(OSError):  # a worker that is being recycled may drop a connection
                served.append(get("/page.png"))
            time.sleep(0.05)
            assert server.poll() is None
        assert f'calls_total{{outcome="exact"}} {len(served)}.0' in wait_for('{code="process-killed"} 1.0')
        time.sleep(0.5)
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)
    report = as_json("report", tmp_path)
    assert (only(report, "process-killed")["sample"], report["status"]) == ("/fatal.png", 1)
    assert {str(worker["worker"]) for worker in report["ranks"] if worker["state"] != "killed"} == set(served)


CHURN = """
import os, signal, threading
import paddle_memsafe
from paddle_memsafe.runtime.service import service

paddle_memsafe.enable()

def call(name, inside=lambda: None):
    service().note_file(name)
    with service().call():
        service().begin_step([1, 3, 32, 32])
        inside()

def die_after_another_call():
    other = threading.Thread(target=call, args=["finished.png"])
    other.start()
    other.join()
    os.kill(os.getpid(), signal.SIGKILL)

def refuse():
    raise paddle_memsafe.BudgetError("too large")

with paddle_memsafe.watch() as run:
    run.step()
call("warm-up.png")
for inside in [die_after_another_call] + [refuse] * WORKERS:
    if not os.fork():
        try:
            call("lost.png", inside)
        finally:
            os._exit(0)
    os.wait()
"""


@posix_only
def test_pruning_keeps_the_kill_and_all_that_is_not_a_dead_worker_of_this_service(tmp_path):
    folder = tmp_path / "memsafe"
    python("-c", CHURN.replace("WORKERS", "1"), cwd=tmp_path)
    of_another_service = set(folder.iterdir())
    python("-c", CHURN.replace("WORKERS", "12"), cwd=tmp_path)
    assert len(of_another_service) == 4
    assert of_another_service < set(folder.iterdir())
    # The training, the master, the kill, four dead workers and the last one.
    assert len(set(folder.iterdir()) - of_another_service) == 8
    assert [start["source"] for start in lines(folder, "start")].count("watch") == 2
    report = as_json("report", folder)
    kill = only(report, "process-killed")
    assert (kill["sample"], len(report["ranks"])) == ("lost.png", 7)
    assert "finished.png" not in kill["message"]


def test_a_service_that_cannot_write_in_its_folder_is_still_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "memsafe").symlink_to("missing/folder")  # which stops root too, as permissions would not
    enable()
    with service().call():
        service().begin_step([1, 3, 32, 32])
    assert "warning" not in capsys.readouterr().err
    assert as_json("report", ".")["ranks"][0]["steps"] == {"predict": 1}
