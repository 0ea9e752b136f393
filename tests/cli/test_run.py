import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from paddle_memsafe.sizes import GIB
from tests.support.process import CLI, ROOT, python


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(code):
        (tmp_path / "my script.py").write_text("import os, signal, subprocess, sys, time\n" + code)
        return "my script.py"

    return write


def test_script_sees_what_plain_python_gives_it(script):
    name = script("print(__name__, sys.argv, sys.path, input(), 'numpy' in sys.modules)\nraise KeyError('mine')")
    plain, ours = (python(*prefix, name, "--set", "-c", "a b", stdin=b"typed") for prefix in ([], [*CLI, "run"]))
    assert (ours.status, ours.out) == (plain.status, plain.out)
    assert ours.err.startswith(plain.err)


@pytest.mark.parametrize(("code", "status"), [("sys.exit(7)", 7), ("pass", 0), ("os.killpg(0, 9)", 137)])
def test_exit_status(script, code, status):
    assert python(*CLI, "run", script(code)).status == status


def test_an_existing_sitecustomize_still_runs(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.marker = 5")
    assert python(*CLI, "run", script("print('RESULT', marker)"), env={"PYTHONPATH": str(tmp_path)}).result == 5


def test_a_sitecustomize_that_raises_leaves_the_script_protected(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("raise RuntimeError('broken site')")
    search_path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    ours = python(*CLI, "run", script("bytearray(1 << 40)"), cap=GIB, env=search_path)
    assert ours.err.count("RuntimeError: broken site") == 2  # from the command's Python, and from the script's
    assert "[memsafe] error: oom" in ours.err


@pytest.mark.parametrize(
    ("flags", "keywords", "winner"),
    [([], "", "cap"), ([], "paste='off'", "off"), (["--set", "paste=chunk"], "paste='off'", "chunk")],
)
def test_set_beats_keywords_and_config(script, flags, keywords, winner):
    code = f"""import paddle_memsafe
from paddle_memsafe.runtime import current, layers, settings
paddle_memsafe.enable({keywords})
current().layers.set_config(layers.ConfigBlock({{'paste': 'cap'}}))
print(settings().paste)"""
    assert python(*CLI, "run", *flags, script(code)).out == f"{winner}\n"


def test_a_very_long_command_line(script):
    files = [f"images/{number:040}.jpg" for number in range(4000)]
    assert python(*CLI, "run", script("print('RESULT', len(sys.argv))"), *files).result == 4001


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "nope.py"], "no such script: nope.py"),
        (["run", "python", "x.py"], "leave out 'python'"),
        (["run"], "needs a script"),
        (["run", "--set", "paste=rel", "x.py"], "did you mean 'rle'"),
        (["run", "--set", "paste", "x.py"], "KEY=VALUE"),
        (["rnu"], "invalid choice"),
    ],
)
def test_mistakes_are_one_line(args, message):
    run = python(*CLI, *args)
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert message in run.err


def start(name):
    child = subprocess.Popen([sys.executable, *CLI, "run", name], stdout=subprocess.PIPE, start_new_session=True)
    return child, psutil.Process(int(child.stdout.readline()))


def gone(process):
    for _ in range(100):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_signals_pass_and_no_orphan_stays(script):
    child, grandchild = start(
        script("""
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
time.sleep(60)""")
    )
    child.terminate()
    assert child.wait(20) == 42
    assert gone(grandchild)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the parent-death signal")
def test_script_ends_when_the_supervisor_is_killed(script):
    child, process = start(script("print(os.getpid(), flush=True)\ntime.sleep(60)"))
    os.kill(child.pid, signal.SIGKILL)
    child.wait()
    assert gone(process)
