import pytest

from paddle_memsafe.sizes import GIB
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes, lines, only

LOADER = """
import multiprocessing, os, signal, sys, time, numpy as np, paddle
class Data(paddle.io.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index):
        time.sleep(0.05)
        if index == 7 and "spike" in sys.argv:
            np.ones(50_000_000)
        if index == 13:
            held = np.ones(30_000_000)
            time.sleep(0.8)
            os.kill(os.getpid(), signal.SIGKILL)
        return np.zeros(2, "float32")
def loop(step):
    for batch in paddle.io.DataLoader(Data(), batch_size=2, num_workers=2):
        step()
if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1], force=True)
    if "watch" in sys.argv:
        import paddle_memsafe
        with paddle_memsafe.watch() as run:
            loop(run.step)
    loop(lambda: None)
"""


@pytest.mark.trainer
@pytest.mark.parametrize(
    ("launcher", "args"),
    [([*CLI, "run"], ["fork", "spike"]), ([*CLI, "run"], ["spawn", "watch"]), ([], ["fork", "watch"])],
)
def test_a_worker_killed_in_mid_sample(tmp_path, launcher, args):
    (tmp_path / "s.py").write_text(LOADER)
    run = python(*launcher, "s.py", *args, cwd=tmp_path, cap=3 * GIB)
    assert run.status == 1
    assert run.err.count("while loading sample 13") == 1
    output = as_json("report", tmp_path / "memsafe")
    finding = only(output, "worker-killed")
    assert (finding["sample"], finding["signal"], output["status"]) == (13, 9, 1)
    assert finding["bytes"] > 240e6
    assert "its memory went from" in finding["message"]
    assert [f["sample"] for f in output["findings"] if f["code"] == "spike"] == [7] * ("spike" in args)


KILLED = """
import os, signal, paddle_memsafe
with paddle_memsafe.watch(log_dir="logs") as run:
    for step in range(9):
        run.step("train", sample=f"{step}.jpg", shape=[1, 3, 8, 8], epoch=4)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("supervised", [True, False])
def test_a_trainer_killed_by_sigkill(tmp_path, supervised):
    (tmp_path / "s.py").write_text(KILLED)
    run = python(*([*CLI, "run"] if supervised else []), "s.py", cwd=tmp_path)
    assert run.status == (137 if supervised else -9)
    output = as_json("report", tmp_path / "logs")
    finding = only(output, "process-killed")
    assert (output["state"], finding["sample"]) == ("killed", "8.jpg")
    assert "train step 8 of epoch 4, on input 1x3x8x8" in finding["message"]
    assert ("OOM kill counter" in finding["message"]) == ("process-killed" in run.err) == supervised
    assert not (tmp_path / "memsafe").exists()


def test_a_script_with_no_paddle_is_recorded(tmp_path):
    code = "import os, time\nheld = b'x' * 300_000_000\ntime.sleep(1)\nos.kill(os.getpid(), 9)"
    (tmp_path / "s.py").write_text(code)
    assert python(*CLI, "run", "--set", "log_dir=logs", "s.py", cwd=tmp_path, cap=GIB).status == 137
    assert only(as_json("report", tmp_path / "logs"), "process-killed")["bytes"] > 300e6
    assert lines(tmp_path / "logs", "tick")[-1]["host_limit"] > 0


def test_a_spike_in_a_script_with_no_paddle(tmp_path):
    code = "import time\ntime.sleep(2.5)\nheld = b'x' * 900_000_000\ntime.sleep(1)\ndel held\ntime.sleep(1)"
    (tmp_path / "s.py").write_text(code)
    assert python(*CLI, "run", "s.py", cwd=tmp_path, cap=2 * GIB).status == 0
    assert codes(as_json("report", tmp_path)) == ["spike", "unprotected"]


def test_sigterm_is_not_a_memory_fault(tmp_path):
    (tmp_path / "s.py").write_text(KILLED.replace("SIGKILL", "SIGTERM"))
    assert python(*CLI, "run", "s.py", cwd=tmp_path).status == 143
    output = as_json("report", tmp_path / "logs")
    assert (output["state"], output["findings"]) == ("stopped", [])


def test_ranks_that_the_launcher_ends_are_not_blamed(tmp_path):
    rank = "import sys, time, paddle_memsafe\nwith paddle_memsafe.watch():\n    print(flush=True); time.sleep(int(sys.argv[1])); 1 / 0"
    launcher = f"""
import subprocess, sys
ranks = [subprocess.Popen([sys.executable, "-c", {rank!r}, wait], stdout=subprocess.PIPE) for wait in ("0", "60")]
ranks[1].stdout.readline(), ranks[0].wait(), ranks[1].terminate(), sys.exit(1)
"""
    (tmp_path / "s.py").write_text(launcher)
    assert "process-killed" not in python(*CLI, "run", "s.py", cwd=tmp_path).err
    assert sorted(line["state"] for line in lines(tmp_path / "memsafe", "end")) == ["failed", "stopped"]
