"""The toolkit knows which guards are in place. It says so when one is not, and offers none that could not help."""

import json
import shutil
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from paddle_memsafe.sizes import GIB
from tests.support import det_project, ocr_project
from tests.support.process import CLI, ROOT, SUPPORT, python
from tests.support.reports import as_json, only

pytestmark = pytest.mark.trainer


def fork_of(package, folder, file, change):
    """A copy of an installed package in which `change` has edited one file. Returns the environment that imports it."""
    source = Path(PathFinder.find_spec(package).origin).parent  # other tests leave stand-ins in `sys.modules`
    copy = folder / "fork" / package
    shutil.copytree(
        source,
        copy,
        copy_function=lambda old, new: Path(new).symlink_to(old),
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    change(copy / file)
    return {"PYTHONPATH": f"{folder / 'fork'}:{SUPPORT}:{ROOT}"}


def replacing(old, new):
    def change(path):
        text = path.read_text(encoding="utf-8")
        assert old in text
        path.unlink()
        path.write_text(text.replace(old, new), encoding="utf-8")

    return change


def warnings(run):
    return [line for line in run.said if "unprotected" in line]


def test_report_lists_the_guards_and_the_settings(project, tmp_path):
    det_project.run_tool(det_project.write_config(project, tmp_path), "eval", settings=["targets=off"], cap=3 * GIB)
    (rank,) = as_json("report", tmp_path / "out")["ranks"]
    assert (sorted(rank["guards_in_place"]), rank["guards_left_out"]) == (["large-inputs", "masks"], {})
    assert "ppdet.modeling.post_process.MaskPostProcess.__call__" in rank["guards_in_place"]["masks"]
    shown = " ".join(python(*CLI, "report", "out", cwd=tmp_path).out.split())
    assert "Guards in place mask pasting, large inputs" in shown
    assert "targets=off; the others at their defaults" in shown


def test_a_run_that_was_only_watched_claims_no_guard(tmp_path):
    python("-c", "import paddle_memsafe\nwith paddle_memsafe.watch() as run: run.step()", cwd=tmp_path)
    assert "none; the run was only watched" in python(*CLI, "report", ".", cwd=tmp_path).out


READS_A_PAGE = """
import cv2, deployed, numpy, paddle_memsafe
paddle_memsafe.enable()
page = cv2.putText(numpy.full((64, 256, 3), 255, numpy.uint8), "Invoice", (9, 40), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
assert deployed.reader(3)(page)
"""


@pytest.mark.slow
def test_paddlex_with_its_detector_renamed(tmp_path):
    renamed = replacing("class TextDetRunnerPredictor(", "class Finder(")
    env = fork_of("paddlex", tmp_path, "inference/models/text_detection/predictor.py", renamed)
    users = tmp_path / "fork/paddlex/inference/models/text_detection/__init__.py"
    replacing("TextDetRunnerPredictor", "Finder")(users)
    run = python("-c", READS_A_PAGE, cwd=tmp_path, env=env, cap=3 * GIB)
    assert run.status == 0, run.err
    assert ["TextDetRunnerPredictor" in line for line in warnings(run)] == [True]
    output = as_json("report", tmp_path)
    assert "Found: unprotected" in output["verdict"]
    (rank,) = output["ranks"]
    assert ["TextDet" in name for name in rank["guards_left_out"]["large-inputs"]] == [True]
    in_place = " ".join(rank["guards_in_place"]["large-inputs"])
    assert ["TextDet" in in_place, "TextRec" in in_place, "PaddleStaticRunner" in in_place] == [False, True, True]


def test_paddleocr_with_no_train_function(tmp_path):
    env = fork_of("paddleocr", tmp_path, "tools/program.py", replacing("\ndef train(", "\ndef fit("))
    run = ocr_project.run_tool(ocr_project.write_config(tmp_path), "eval", env=env, cap=3 * GIB)
    assert run.result["hmean"] > 0.5
    assert ["tools.program.train does not exist" in line for line in warnings(run)] == [True]


def test_a_model_that_no_guard_covers_is_not_offered_one(tmp_path):
    wide = {"name": "InkDetector", "width": 1024}
    ocr_project.write_config(tmp_path, [(1280, 1280)], net=wide, Architecture={"model_type": "e2e"})
    script = "import ocr_parts, ppocr.postprocess as post, ocr_tool\n"
    script += "post.build_post_process = lambda *args: print\nocr_tool.main()"
    (tmp_path / "s.py").write_text(script)
    run = python(*CLI, "run", "s.py", "eval", "-c", "job.yml", cwd=tmp_path, cap=3 * GIB)
    finding = only(as_json("report", tmp_path / "out"), "oom")
    assert (run.status, finding["cause"]) == (1, "input-too-large")
    assert ("oversize=auto" in json.dumps(finding), "No guard covers the code" in finding["message"]) == (False, True)


FAILS_IN_A_SERVICE = """
import deployed, numpy, paddle_memsafe
paddle_memsafe.enable()
ocr = deployed.paddleocr_2()
ocr.text_detector.preprocess_op.insert(0, lambda data: numpy.ones(8 << 30, numpy.uint8))
ocr.ocr(numpy.full((64, 64, 3), 255, numpy.uint8), cls=False)
"""


def test_a_protected_service_is_not_told_to_enable(tmp_path):
    (tmp_path / "s.py").write_text(FAILS_IN_A_SERVICE)
    assert python("s.py", cwd=tmp_path, cap=3 * GIB).status == 1
    fix = only(as_json("report", tmp_path), "oom")["fix"]
    assert ("enable(" in fix, "oversize" in fix, "Scale" in fix) == (False, False, True)
