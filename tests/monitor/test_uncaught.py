"""Under `run`, any out-of-memory error that ends a script, a thread or a child is reported, and only once."""

import pytest

from paddle_memsafe.sizes import GIB
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes, only

START = """
import multiprocessing, subprocess, sys, threading
import numpy as np
import paddle_memsafe
def fail():
    np.ones(4 << 30, np.uint8)
def loop(step=lambda: None):
    with paddle_memsafe.watch() as run:
        run.step("train", "a.jpg")
        step()
"""
# The script's last lines, and its exit status.
SCRIPTS = {
    "no loop": ("fail()", 1),
    "before a loop": ("fail(); loop()", 1),
    "in a loop": ("loop(fail)", 1),
    "after a loop": ("loop(); fail()", 1),
    "replaced hook": ("sys.excepthook = lambda *error: sys.exit(4)\nfail()", 4),
    "wrapped": ("try: fail()\nexcept MemoryError as error: raise KeyError('mine') from error", 1),
    "wrapped outside its loop": ("try: loop(fail)\nexcept MemoryError as error: raise KeyError('mine') from error", 1),
    "threads": ("for _ in range(2): threading.Thread(target=fail).start()", 0),
    "thread, then a loop": (
        "threading.excepthook = print\nthread = threading.Thread(target=fail); thread.start(); thread.join(); loop()",
        0,
    ),
    "subprocess": ("subprocess.run([sys.executable, '-c', 'import numpy; numpy.ones(1 << 29)'], check=True)", 1),
    "multiprocessing": ("multiprocessing.get_context('fork').Process(target=fail).start()", 0),
    "pool": ("multiprocessing.get_context('fork').Pool(1).apply(fail)", 1),
}


def run_script(folder, code):
    (folder / "s.py").write_text(code)
    return python(*CLI, "run", "s.py", cwd=folder, cap=GIB)


@pytest.mark.parametrize("name", SCRIPTS)
def test_one_finding_live_and_in_the_report(tmp_path, name):
    code, status = SCRIPTS[name]
    run = run_script(tmp_path, START + code)
    assert (run.status, run.err.count("[memsafe] error: oom")) == (status, 1), run.err
    output = as_json("report", tmp_path)
    finding = only(output, "oom")
    assert (output["state"], output["status"]) == ("failed" if status else "finished", 1)
    assert (finding["bytes"], finding["device"]) == (4 * GIB, "cpu")
    assert finding["message"] in run.err
    assert "CONFIG" not in finding["fix"]


@pytest.mark.trainer
@pytest.mark.parametrize("allocation", ["np.ones(4 << 30, np.uint8)", "bytearray(4 << 30)"])
def test_in_loader_workers(tmp_path, allocation):
    (tmp_path / "s.py").write_text(f"""
import numpy as np, paddle
class Data(paddle.io.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return {allocation}
list(paddle.io.DataLoader(Data(), num_workers=2))""")
    run = python(*CLI, "run", "s.py", cwd=tmp_path, cap=3 * GIB, timeout=90)
    assert (run.status, run.err.count("[memsafe] error: oom")) == (1, 1)
    assert codes(as_json("report", tmp_path), ["error"]) == ["oom"]


def test_memory_that_is_used_up_to_the_last_page(tmp_path):
    run = run_script(tmp_path, "kept = None\nwhile True:\n    kept = (kept, b'x' * 3000 + bytes(1))")
    assert "[memsafe] error: oom" in run.err
    assert only(as_json("report", tmp_path), "oom")["cause"] == "undecided"


def test_an_absurd_numpy_array_is_not_blamed_on_cuda(tmp_path):
    run_script(tmp_path, "import numpy\nnumpy.ones(1 << 50)")
    assert only(as_json("report", tmp_path), "oom")["cause"] == "undecided"


@pytest.mark.parametrize("ending", ["", "raise KeyError('MemoryError')"])
def test_an_error_that_the_script_handles_is_not_reported(tmp_path, ending):
    run_script(tmp_path, f"{START}try: fail()\nexcept MemoryError: pass\n{ending}")
    assert codes(as_json("report", tmp_path), ["error"]) == []


def test_a_budget_error_names_its_device(tmp_path):
    code = """
import pickle
error = paddle_memsafe.BudgetError("a.jpg is too large", device="gpu", needed=900, budget=500)
def refuse():
    raise pickle.loads(pickle.dumps(error))
loop(refuse)"""
    run_script(tmp_path, START + code)
    finding = only(as_json("report", tmp_path), "oom")
    assert (finding["device"], finding["bytes"], finding["cause"]) == ("gpu", 900, "input-too-large")
    assert finding["message"] == "GPU memory would have gone over the budget during train. a.jpg is too large."
