"""When `run --restarts` starts a script again, and from where; and how SIGTERM is held back."""

import os
import signal
import time

import pytest

from paddle_memsafe.cli.restarts import Attempt, Cause, Restarts
from paddle_memsafe.monitor import messages as m
from paddle_memsafe.monitor.channel import Channel
from paddle_memsafe.monitor.resuming import resume_point
from tests.support.process import CLI, python

SCRIPT, RANK = os.getpid(), 2**22 + 1  # no process has the second


def attempt_with(folder, *messages):
    (folder / "messages").write_text("")
    for message in messages:
        Channel(folder).send(message)
    return Attempt(SCRIPT, Channel(folder))


@pytest.mark.parametrize(
    ("messages", "ending", "cause"),
    [
        ([m.UncaughtError(SCRIPT, True)], (1, 0, False), Cause.MEMORY),
        ([m.UncaughtError(SCRIPT, False)], (1, 0, False), Cause.OTHER),
        ([], (137, 9, False), Cause.KILL),
        ([], (137, 9, True), Cause.OTHER),
        ([m.AskedToStop()], (137, 9, False), Cause.OTHER),
        ([], (139, 11, False), Cause.OTHER),
        ([m.TrainingBegun(RANK)], (247, 0, False), Cause.KILL),
        ([m.TrainingBegun(RANK)], (1, 0, False), Cause.OTHER),
        ([m.TrainingBegun(RANK)], (15, 0, False), Cause.OTHER),
        ([m.TrainingBegun(RANK), m.RanksFailed([-6, -9])], (250, 0, False), Cause.KILL),
        ([m.TrainingBegun(RANK), m.RanksFailed([-11])], (247, 0, False), Cause.OTHER),
        ([m.TrainingBegun(RANK), m.RanksFailed([3])], (247, 0, False), Cause.OTHER),
        ([m.RanksFailed([-9]), m.AskedToStop()], (247, 0, False), Cause.KILL),
        ([m.AskedToStop(), m.RanksFailed([-9])], (247, 0, False), Cause.OTHER),
        ([m.TrainingBegun(RANK), m.UncaughtError(RANK, True), m.RanksFailed([-6, 1])], (250, 0, False), Cause.MEMORY),
        ([m.TrainingBegun(RANK)], (250, 0, False), Cause.OTHER),
        ([m.TrainingBegun(RANK)], (245, 0, False), Cause.OTHER),
        ([m.TrainingBegun(RANK), m.TrainingEnded(RANK), m.UncaughtError(RANK, False)], (1, 0, False), Cause.OTHER),
    ],
)
def test_the_cause(tmp_path, messages, ending, cause):
    assert attempt_with(tmp_path, *messages).cause(*ending) is cause


@pytest.mark.parametrize(("seconds", "cause"), [(1, Cause.MEMORY), (3600, Cause.OTHER)])
def test_a_threads_shortage_explains_only_an_error_that_follows_soon(tmp_path, monkeypatch, seconds, cause):
    attempt = attempt_with(tmp_path, m.UncaughtShortage(SCRIPT, None, "", None))
    attempt.tick()
    later = time.monotonic() + seconds
    monkeypatch.setattr(time, "monotonic", lambda: later)
    Channel(tmp_path).send(m.UncaughtError(SCRIPT, False))
    assert attempt.cause(1, 0, False) is cause


# The launcher must end rank 0 with SIGKILL, and gives that status as its own.
RANKS = """
import os, signal, time
from paddle_memsafe.monitor import channel, messages, resuming
send = channel.Channel.shared().send
send(messages.TrainingBegun(os.getpid()))
if os.environ["PADDLE_TRAINER_ID"] == "0":
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), 9))
    send(messages.CheckpointSaved("training", os.path.abspath("saved"), 1))
    open(f"{os.getppid()}.ready", "w").close()
    time.sleep(60)
while not os.path.exists(f"{os.getppid()}.ready"):
    time.sleep(0.05)
os._exit(3) if resuming.resume_point("training") else os.kill(os.getpid(), 9)
"""


@pytest.mark.trainer
def test_a_killed_rank_is_restarted_and_a_crashed_one_is_not(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    (tmp_path / "saved.pdparams").touch()
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2", "ranks.py"]
    run = python(*CLI, "run", "--restarts=5", *launch, cwd=tmp_path, timeout=90)
    decisions = [line for line in run.said if "the training was killed" in line]
    assert run.status == 247, run.err
    assert ["Restart 1 of 5" in line for line in decisions] == [True]


def follows(restarts, folder, *messages):
    attempt = attempt_with(folder, *messages)
    return restarts.should_follow(attempt, attempt.cause(137, 9, False))


def saved(folder, name, epochs):
    (folder / f"{name}.pdparams").touch()
    return m.CheckpointSaved("training", str(folder / name), epochs)


def test_only_a_whole_checkpoint_of_this_run_is_chosen(tmp_path, monkeypatch):
    first, latest, restarts = saved(tmp_path, "first", 1), saved(tmp_path, "latest", 2), Restarts(1)
    assert not follows(restarts, tmp_path)
    assert follows(restarts, tmp_path, first, latest, m.CheckpointBegun(latest.path))
    for name, value in restarts.environment().items():
        monkeypatch.setenv(name, value)
    assert resume_point("training").path == first.path


@pytest.mark.parametrize(("allowed", "epochs", "goes_on"), [(5, 2, True), (5, 1, False), (1, 2, False)])
def test_a_restart_must_finish_an_epoch(tmp_path, allowed, epochs, goes_on):
    restarts = Restarts(allowed)
    assert follows(restarts, tmp_path, saved(tmp_path, "a", 1))
    assert follows(restarts, tmp_path, saved(tmp_path, "b", epochs)) is goes_on


STUCK = """
import ctypes, os, threading
from paddle_memsafe.runtime.sigterm import HeldSigterm
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
with HeldSigterm(lambda: print("came"), lambda: print("released", flush=True), seconds=0.2).holding():
    threading.Timer(0.2, os.kill, [os.getpid(), 15]).start()
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""


def test_sigterm_ends_a_process_that_is_stuck_outside_python():
    run = python("-c", STUCK, timeout=30)
    assert (run.status, run.out) == (-signal.SIGTERM, "came\nreleased\n")


TWICE = """
import signal, threading, time
from paddle_memsafe.runtime.sigterm import HeldSigterm
came = threading.Event()
with HeldSigterm(came.set, lambda: None).holding():
    signal.raise_signal(signal.SIGTERM)
    came.wait()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.01)
"""


def test_a_second_sigterm_prints_no_error():
    run = python("-c", TWICE, timeout=30)
    assert (run.status, run.err) == (-signal.SIGTERM, "")
