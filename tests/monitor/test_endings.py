"""A record ends as its process did, also when that process skips its clean-up or cannot write."""

import pytest

from tests.support.process import CLI, python
from tests.support.reports import as_json, codes

LOOP = """
import os, resource, sys, paddle_memsafe
with paddle_memsafe.watch(log_dir="logs") as run:
    run.step("train")
    {}
"""
FILL_THE_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); [run.step() for _ in range(100)]"
ENDINGS = {
    "_exit(0)": ("os._exit(0)", 0, "finished"),
    "_exit(3)": ("os._exit(3)", 3, "failed"),
    "exec": ("os.execlp('true', 'true')", 0, "finished"),
    "full disk": (FILL_THE_DISK, 0, "finished"),
    "full disk, _exit(0)": (f"{FILL_THE_DISK}; os._exit(0)", 0, "finished"),
}


def ended(folder, launcher, code):
    (folder / "s.py").write_text(LOOP.format(code))
    return python(*launcher, "s.py", cwd=folder), as_json("report", folder / "logs")


@pytest.mark.parametrize("launcher", [[], [*CLI, "run"]], ids=["python", "run"])
@pytest.mark.parametrize("name", ENDINGS)
def test_an_exit_is_not_a_kill(tmp_path, launcher, name):
    code, status, state = ENDINGS[name]
    run, output = ended(tmp_path, launcher, code)
    assert (run.status, output["state"], codes(output, ["error"])) == (status, state, [])
    assert "process-killed" not in run.err
    assert ("could no longer be written" in output["verdict"]) == ("full disk" in name)


def test_an_exit_from_native_code_under_run(tmp_path):
    _, output = ended(tmp_path, [*CLI, "run"], "import ctypes; ctypes.CDLL(None)._exit(0)")
    assert (output["state"], codes(output, ["error"])) == ("finished", [])


@pytest.mark.parametrize(
    "code",
    ["os.waitpid(os.fork() or os._exit(0), 0)", "try: os.execv('/no/such', ['x'])\n    except OSError: pass"],
    ids=["exit of a fork", "failed exec"],
)
def test_a_later_kill_is_still_a_kill(tmp_path, code):
    _, output = ended(tmp_path, [], f"{code}\n    os.kill(os.getpid(), 9)")
    assert (output["state"], codes(output)) == ("killed", ["process-killed"])


def test_a_failure_after_the_last_loop(tmp_path):
    _, output = ended(tmp_path, [*CLI, "run"], "pass\nsys.exit(2)")
    assert output["state"] == "failed"
    assert "an error that is not recorded" in output["verdict"]


def test_a_kill_is_explained_when_no_record_can_be_written(tmp_path):
    (tmp_path / "logs").touch()
    (tmp_path / "s.py").write_text(LOOP.format("os.kill(os.getpid(), 9)"))
    assert "process-killed" in python(*CLI, "run", "s.py", cwd=tmp_path).err


def test_nothing_stays_patched(tmp_path):
    check = "pass\nimport posix\nprint('RESULT', int(os._exit is posix._exit and os.execv is posix.execv))"
    assert ended(tmp_path, [], check)[0].result == 1
