"""Ends that leave the script no last word: a crash code of Windows, and a kill that takes `run` too."""

import os
import subprocess
import sys

import pytest

from paddle_memsafe.diagnose.commands import RunCommand
from paddle_memsafe.diagnose.crash_codes import CTRL_C_STATUS, signed
from paddle_memsafe.monitor.channel import Channel
from paddle_memsafe.monitor.supervisor_recorder import SupervisorRecorder
from paddle_memsafe.monitor.system_sampler import SystemSampler
from paddle_memsafe.settings import Settings
from paddle_memsafe.shell import Shell
from tests.support.process import CLI, ENVIRONMENT, python
from tests.support.reports import as_json, codes, only

IN_A_STEP = """import os, paddle_memsafe
with paddle_memsafe.watch() as run:
    run.step("train", sample="a.jpg")
    os.kill({victim}, 9)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(
    ("code", "status", "state", "sample"),
    [
        ("pass", 0xC0000005, "failed", None),
        (IN_A_STEP.format(victim="os.getpid()"), 0xC0000005, "failed", "a.jpg"),
        ("pass", CTRL_C_STATUS, "stopped", None),
    ],
)
def test_a_status_of_windows(tmp_path, monkeypatch, code, status, state, sample):
    """No process on Linux can end with such a status, so the recorder is told of it."""
    monkeypatch.chdir(tmp_path)
    channel = Channel(tmp_path)
    environment = {**os.environ, **ENVIRONMENT, "PADDLE_MEMSAFE_CHANNEL": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as child:
        command = RunCommand(["my script.py"], shell=Shell.POWERSHELL)
        recorder = SupervisorRecorder(child.pid, command, Settings.of({}), channel, SystemSampler())
    recorder.finish(status, 0, asked_to_stop=False)
    report = as_json("report", tmp_path / "memsafe")
    assert (report["state"], codes(report, ["error"])) == (state, ["process-crashed"] if state == "failed" else [])
    if state == "failed":
        crash = only(report, "process-crashed")
        assert (crash["sample"], crash["points_to_memory"]) == (sample, False)
        assert '$env:PYTHONFAULTHANDLER="1"; paddle-memsafe run "my script.py"\n' in crash["fix"]


def test_a_crash_code_is_passed_on_as_sys_exit_needs_it():
    assert [signed(status) for status in (0, 137, 0xC0000005)] == [0, 137, -1073741819]


def test_a_pod_that_is_killed_whole(tmp_path):
    (tmp_path / "job.py").write_text(IN_A_STEP.format(victim="os.getppid()"))
    run = python(*CLI, "run", "job.py", cwd=tmp_path, env={"KUBERNETES_SERVICE_HOST": ""})
    (tmp_path / "job.log").write_text(run.err)
    assert run.status == -9 and "process-killed" not in run.err
    for page in as_json("report", tmp_path / "memsafe"), as_json("explain", tmp_path / "job.log"):
        killed = only(page, "process-killed")
        assert killed["sample"] == "a.jpg" and "whole container" in killed["message"]
        assert "kubectl describe pod" in killed["fix"] and "dmesg" not in killed["fix"]


def test_a_dry_runs_script_gets_a_new_stream_for_its_output(tmp_path):
    """In a console of Windows, the old stream holds a handle that has been closed."""
    code = "import sys; old = sys.stdout; from paddle_memsafe.integrations.shared import dry_run; dry_run.start(); "
    run = python("-c", code + "print('新', old not in (sys.stdout, sys.__stdout__))")
    assert (run.out, run.err) == ("", "新 True\n")
