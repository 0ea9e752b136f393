"""`run` among the other processes of a shell: what it inherits, pipelines, the terminal and suspension."""

import gzip
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pexpect
import psutil
import pytest

from tests.support.process import CLI, ENVIRONMENT

RUN = f"{sys.executable} -m paddle_memsafe run"
ASKS = "while True:\n    print('got', input('ask>').upper())"
# Like a pager, it changes the terminal's mode and reads keys from it while its input is still open.
PAGER = """
import os, sys, termios
keys = open("/dev/tty")
for line in sys.stdin:
    termios.tcsetattr(keys, termios.TCSANOW, termios.tcgetattr(keys))
    print(f"page {line.strip()}:", flush=True)
    print("key", keys.readline().strip().upper(), flush=True)
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])


def write(code, name="s.py"):
    Path(name).write_text("import os, signal, subprocess, sys, time\n" + code)


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def status_of(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE


def bash(command):
    return subprocess.run(["bash", "-c", command], start_new_session=True, timeout=60).returncode


def test_a_compressed_log_is_whole_and_holds_the_post_mortem():
    write("print('x' * 100_000, flush=True)\nos.kill(os.getpid(), 9)")
    assert bash(f"exec {RUN} s.py > >(gzip > log.gz; touch done) 2>&1") == 137
    assert eventually(Path("done").exists)
    log = gzip.decompress(Path("log.gz").read_bytes()).decode()
    assert "x" * 100_000 in log
    assert "process-killed" in log


def test_only_a_killed_scripts_workers_are_ended():
    Path("helper.sh").write_text("""
echo $$ > helper.pid
sleep 30 & echo $! > child.pid
until [ -e started ]; do sleep 0.05; done
(setsid sleep 30 & echo $! > orphan.pid)
touch orphaned
wait""")
    write("""
open("started", "w").close()
while not os.path.exists("orphaned"):
    time.sleep(0.05)
for name, options in dict(daemon={"start_new_session": True}, bare={"env": {}}).items():
    print(subprocess.Popen(["/bin/sleep", "30"], **options).pid, file=open(name + ".pid", "w"), flush=True)
import multiprocessing
for name, is_daemonic in dict(worker=True, uploader=False).items():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,), daemon=is_daemonic)
    process.start()
    print(process.pid, file=open(name + ".pid", "w"), flush=True)
os.kill(os.getpid(), signal.SIGKILL)""")
    assert bash(f"bash helper.sh & exec {RUN} s.py") == 137
    pids = {path.stem: int(path.read_text()) for path in Path().glob("*.pid")}
    alive = {name for name, pid in pids.items() if status_of(pid) != psutil.STATUS_ZOMBIE}
    for name in alive:
        with suppress(ProcessLookupError):
            os.kill(pids[name], signal.SIGKILL)
    assert (alive, len(pids)) == ({"helper", "child", "orphan", "daemon", "bare", "uploader"}, 7)


def test_a_kill_of_the_scripts_group_spares_the_pipeline_and_the_post_mortem():
    write("os.killpg(0, signal.SIGKILL)")
    assert bash(f"{RUN} s.py 2>&1 | cat > log; exit 3") == 3
    assert "process-killed" in Path("log").read_text()


# A shell with job control but no terminal: it starts a command in a group of its own, and waits for it.
JOB = "import os, subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], preexec_fn=os.setpgrp))"


@pytest.mark.parametrize("launcher", [[], [*CLI, "run"]], ids=["python", "run"])
@pytest.mark.parametrize("target", ["job", "script"])
def test_sigtstp_with_no_terminal_suspends_until_sigcont(launcher, target):
    write("print(os.getpid(), flush=True)\nsys.exit(int(input()))")
    command = [sys.executable, "-c", JOB, sys.executable, *launcher, "s.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as shell:
        script = int(shell.stdout.readline())
        pid = script if target == "script" else psutil.Process(shell.pid).children()[0].pid
        os.kill(pid, signal.SIGTSTP)
        time.sleep(0.5)
        suspended = eventually(lambda: {status_of(pid), status_of(script)} == {psutil.STATUS_STOPPED})
        os.kill(pid, signal.SIGCONT)
        shell.communicate(b"7\n", timeout=20)
    assert (suspended, shell.returncode) == (True, 7)


def converse(*exchanges):
    """Type each text into an interactive shell, and wait for its reply."""

    def default_signals():  # a suite that was started as a background job passes these on as ignored
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_DFL)

    environment = {**os.environ, "PS1": "shell>"}
    shell = pexpect.spawn("bash", ["--norc", "-i"], env=environment, timeout=15, preexec_fn=default_signals)
    try:
        for keys, reply in exchanges:
            shell.send(keys)
            shell.expect(reply)
    finally:
        shell.close()


def test_terminal_input_ctrl_z_and_ctrl_c():
    write(ASKS)
    converse(
        (f"{RUN} s.py\n", "ask>"),
        ("one\n", "got ONE\r\nask>"),
        ("\x1a", "Stopped.*shell>"),
        ("fg\n", "s.py"),
        ("two\n", "got TWO\r\nask>"),
        ("\x03", "KeyboardInterrupt.*shell>"),
        ("echo status $?\n", "status 130"),
        (f'bash -c "{RUN} s.py; exit 5"\n', "ask>"),
        ("three\n", "got THREE\r\nask>"),
        ("\x03", "KeyboardInterrupt.*shell>"),
        ("echo status $?\n", "status 130"),
    )


def test_terminal_input_with_sigint_ignored():
    write("print('got', input('ask>').upper())")
    converse((f"(trap '' INT; exec {RUN} s.py)\n", "ask>"), ("one\n", "got ONE.*shell>"))


def test_ctrl_z_and_ctrl_c_reach_a_script_that_never_reads_and_its_child():
    write("""
signal.signal(signal.SIGCONT, lambda *_: os.write(1, b"woken"))
child = subprocess.Popen(["sleep", "30"])
try:
    print("ready", flush=True)
    time.sleep(30)
finally:
    print("child ended with", child.wait())""")
    converse(
        (f'bash -c "{RUN} s.py; exit 5"\n', "ready"),
        ("\x1a", "Stopped.*shell>"),
        ("sleep 0.3; fg\n", "woken"),
        ("\x03", "child ended with -2.*shell>"),
        ("echo status $?\n", "status 130"),
    )


def test_a_background_job_that_reads_waits_for_fg():
    write("print('got', input('ask>').upper())")
    converse((f"set -b; {RUN} s.py &\n", "Stopped"), ("fg\n", "s.py"), ("one\n", "got ONE.*shell>"))


@pytest.mark.parametrize("script_reads_first", [False, True])
def test_a_pager_keeps_the_terminal(script_reads_first):
    first = "input()" if script_reads_first else "'one'"
    write(f"print({first}, flush=True)\nwhile not os.path.exists('done'):\n    time.sleep(0.05)")
    write(PAGER + "    open('done', 'w')", "pager.py")
    converse(
        (f"{RUN} s.py | {sys.executable} pager.py\n" + "one\n" * script_reads_first, "page one:"),
        ("q\n", "key Q.*shell>"),
        ("echo status ${PIPESTATUS[*]}\n", "status 0 0"),
    )
