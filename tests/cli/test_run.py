import os
import shlex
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


def test_the_usual_command_may_start_with_python(script, tmp_path):
    name = script(SAYS_IF_PROTECTED)
    for words in ([name], ["-m", "my script"]):
        assert python(*CLI, "run", sys.executable, *words, "-c", "a").result == [True, ["-c", "a"]]

    (tmp_path / "python").symlink_to(sys.executable)  # as another virtual environment has
    assert "is not the Python" in python(*CLI, "run", "./python", name).err


def test_a_dry_run_that_is_stopped_says_so_and_leaves_no_folder(script, tmp_path):
    code = """from paddle_memsafe.monitor.channel import Channel
Channel.shared()
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(60)"""
    (tmp_path / "temporary").mkdir()
    run = python(*CLI, "dry-run", script(code), env={"TMPDIR": str(tmp_path / "temporary")})
    assert "could not be measured: it was asked to stop" in run.err
    assert list((tmp_path / "temporary").glob("memsafe-*")) == []


def test_a_very_long_command_line(script):
    files = [f"images/{number:040}.jpg" for number in range(4000)]
    assert python(*CLI, "run", script("print('RESULT', len(sys.argv))"), *files).result == 4001


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "nope.py"], "no such script: nope.py"),
        (["run", "elsewhere/python", "x.py"], "is not the Python that paddle-memsafe is installed in"),
        (["run", sys.executable, "-u", "x.py"], "leave out '-u'"),
        (["dry-run", "-c", "model.yml"], "go after its name, as in: paddle-memsafe dry-run tools/train.py"),
        (["run", "sh", "x.sh"], "is not a Python program"),
        (["run", "--budget", "4GiB", "x.py"], "use --set budget=SIZE"),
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


SAYS_IF_PROTECTED = """
import json, sys
from paddle_memsafe.runtime import current
print("RESULT", json.dumps([current().is_protecting, sys.argv[1:]]))
"""


def install_command(folder, first_lines):
    folder.mkdir()
    (folder / "ocr-tool").write_text(first_lines + SAYS_IF_PROTECTED)
    (folder / "ocr-tool").chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize(
    "first_lines",
    [f"#!{sys.executable}", "#!/usr/bin/env python3", f"#!/bin/sh\n'''exec' {sys.executable} \"$0\" \"$@\"\n' '''"],
    ids=["plain", "env", "long"],
)
def test_a_command_on_the_path_runs_protected(tmp_path, first_lines):
    path = install_command(tmp_path / "bin", first_lines)
    assert python(*CLI, "run", "ocr-tool", "ocr", "-i", cwd=tmp_path, env=path).result == [True, ["ocr", "-i"]]


def test_a_command_of_another_python_is_refused(tmp_path):
    path = install_command(tmp_path / "bin", f"#!{tmp_path}/bin/python3.9")
    run = python(*CLI, "run", "ocr-tool", cwd=tmp_path, env=path)
    assert run.status == 2
    assert f"belongs to the Python in {tmp_path}/bin" in run.err


def test_a_command_beside_the_interpreter_needs_no_path_and_beats_its_own_package(tmp_path):
    (tmp_path / "pygmentize").mkdir()  # pytest needs Pygments, which installs this command
    for name in ("__init__.py", "__main__.py"):
        (tmp_path / "pygmentize" / name).write_text("from . import missing")
    assert python(*CLI, "run", "pygmentize", "-V", cwd=tmp_path, env={"PATH": ""}).out.startswith("Pygments version")


TAKES_ONLY_A_CONFIG = """
import argparse, json
from paddle_memsafe.runtime import settings
parser = argparse.ArgumentParser()
parser.add_argument("-c")
has_budget = settings().budget == settings().of({"budget": "4GiB"}).budget
print("RESULT", json.dumps([parser.parse_args().c, settings().paste, has_budget]))
"""


def test_our_flags_after_the_script_get_a_hint_that_works_when_pasted(script):
    name = script(TAKES_ONLY_A_CONFIG)
    run = python(*CLI, "run", name, "--budget", "4GiB", "-c", "a b.yml", "--set=paste=chunk")
    program, *words = shlex.split(run.err.splitlines()[-1])
    assert (run.status, program) == (2, "paddle-memsafe")
    assert python(*CLI, *words).result == ["a b.yml", "chunk", True]


def test_a_script_that_ignores_our_flag_gets_it_with_a_hint(script):
    run = python(*CLI, "run", script("print(*sys.argv[1:])"), "--set", "paste=chunk")
    assert (run.status, run.out) == (0, "--set paste=chunk\n")
    assert "paddle-memsafe run --set paste=chunk 'my script.py'\n" in run.err


def test_a_scripts_own_flag_gets_no_hint(script):
    name = script("print(sys.argv[sys.argv.index('--budget') + 1])")
    run = python(*CLI, "run", name, "--budget", "4GiB", "--set", "lr=0.1")
    assert run.out == "4GiB\n"
    assert "meant for paddle-memsafe" not in run.err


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


@pytest.mark.parametrize("launcher", [[], [*CLI, "run"]], ids=["python", "run"])
@pytest.mark.parametrize(("send", "survivors"), [(os.kill, ["apart", "beside"]), (os.killpg, ["apart"])])
def test_a_signal_reaches_the_processes_that_it_would_under_python(script, launcher, send, survivors):
    name = script("""
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
for name in ("apart", "beside"):
    subprocess.Popen(["sh", "-c", f"read go; echo {name}"], start_new_session=name == "apart")
print("ready", flush=True)
time.sleep(60)""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *launcher, name], **pipes, start_new_session=True, text=True) as child:
        child.stdout.readline()
        send(child.pid, signal.SIGTERM)
        assert child.wait(20) == 42
        assert sorted(child.communicate(timeout=20)[0].split()) == survivors


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)])
def test_what_the_script_left_running_finishes(script, tmp_path, ending, status):
    (tmp_path / "ckpt").write_text("weights")
    name = script(f"""
for name in ("apart", "beside"):
    subprocess.Popen(f"read go; cp ckpt {{name}}", shell=True, start_new_session=name == "apart")
{ending}""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *CLI, "run", name], **pipes, start_new_session=True) as child:
        assert child.wait(20) == status
        child.communicate(timeout=20)  # which lets the copies begin, and waits for their end
    assert [(tmp_path / name).read_text() for name in ("apart", "beside")] == ["weights", "weights"]


STUCK_LOADER = """
import paddle
class Stuck(paddle.io.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        print(os.getpid(), flush=True)
        os.kill(os.getppid(), signal.SIGKILL) if index else None
        time.sleep(30 * index)
        return index
list(paddle.io.DataLoader(Stuck(), num_workers=1))
"""


@pytest.mark.trainer
def test_the_loader_worker_of_a_killed_trainer_is_ended(script):
    child, worker = start(script(STUCK_LOADER))
    assert child.wait(20) == 137
    assert gone(worker)


def test_a_process_left_running_keeps_its_own_workers(script, tmp_path):
    (tmp_path / "upload.py").write_text("""
import multiprocessing, sys
if __name__ == "__main__":
    worker = multiprocessing.Process(target=multiprocessing.Event().wait, args=(30,), daemon=True)
    worker.start()
    open("started", "w")
    sys.stdin.read()
    print(worker.is_alive())""")
    name = script("""
subprocess.Popen([sys.executable, "upload.py"])
while not os.path.exists("started"):
    time.sleep(0.05)""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *CLI, "run", name], **pipes, start_new_session=True) as child:
        assert child.wait(20) == 0
        assert child.communicate(timeout=20)[0] == b"True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs the parent-death signal")
def test_script_ends_when_the_supervisor_is_killed(script):
    child, process = start(script("print(os.getpid(), flush=True)\ntime.sleep(60)"))
    os.kill(child.pid, signal.SIGKILL)
    child.wait()
    assert gone(process)


def test_a_watched_process_left_running_is_not_reported_as_killed(script, tmp_path):
    (tmp_path / "later.py").write_text("""
import sys, paddle_memsafe
with paddle_memsafe.watch(log_dir="later"):
    open("started", "w")
    sys.stdin.read()""")
    name = script("""
subprocess.Popen([sys.executable, "later.py"])
while not os.path.exists("started"):
    time.sleep(0.05)""")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *CLI, "run", name], **pipes, start_new_session=True) as child:
        assert child.wait(20) == 0
        assert b"process-killed" not in child.communicate(timeout=20)[1]
    (record,) = (tmp_path / "later").glob("*.jsonl")
    assert record.read_text().count('"type":"end"') == 1
