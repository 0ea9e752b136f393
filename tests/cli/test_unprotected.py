"""A script or model that no guard covers is told so, once."""

import pytest

from paddle_memsafe.sizes import GIB
from tests.support import ocr_project
from tests.support.process import CLI, python
from tests.support.reports import as_json, codes, only

WARNING = "[memsafe] warning: unprotected"
LOOP = "import paddle_memsafe\nwith paddle_memsafe.watch() as run: run.step()\n"
TELL = "from paddle_memsafe.runtime import report_unprotected\nreport_unprotected('An odd head.')\n"


def run_script(folder, code, *flags):
    (folder / "s.py").write_text(code)
    return python(*CLI, "run", *flags, "s.py", cwd=folder, cap=3 * GIB)


@pytest.mark.parametrize(
    "code", ["pass", LOOP, "import subprocess, sys\nfor _ in range(2): subprocess.run([sys.executable, '-c', ''])"]
)
def test_a_script_with_no_trainer(tmp_path, code):
    run = run_script(tmp_path, code)
    output = as_json("report", tmp_path)
    assert (run.status, run.err.count(WARNING), output["status"], codes(output)) == (0, 1, 0, ["unprotected"])


def test_a_script_that_fails_before_it_reaches_its_trainer(tmp_path):
    assert run_script(tmp_path, "import imgaugg").err.endswith("No module named 'imgaugg'\n")


@pytest.mark.parametrize(("setting", "warnings"), [("enable=false", 0), ("monitor=false", 1)])
def test_with_recording_off(tmp_path, setting, warnings):
    assert run_script(tmp_path, "pass", "--set", setting).err.count(WARNING) == warnings
    assert not (tmp_path / "memsafe").exists()


@pytest.mark.parametrize(
    ("launcher", "code"),
    [([], TELL + LOOP), *(([*CLI, "run"], code) for code in (TELL, TELL + LOOP, LOOP + TELL))],
    ids=["python, before a loop", "no loop", "before a loop", "after a loop"],
)
def test_a_warning_outside_a_loop_reaches_the_record(tmp_path, launcher, code):
    (tmp_path / "s.py").write_text(code)
    assert python(*launcher, "s.py", cwd=tmp_path).err.count(WARNING) == 1
    assert only(as_json("report", tmp_path), "unprotected")["message"] == "An odd head."


@pytest.mark.trainer
def test_a_paddleocr_model_that_is_no_detector(tmp_path):
    ocr_project.write_config(tmp_path, Architecture={"model_type": "e2e"})
    assert ocr_project.run_tool(tmp_path, "eval", cap=3 * GIB).err.count(WARNING) == 1
    assert "model_type: e2e" in only(as_json("report", tmp_path / "out"), "unprotected")["message"]
