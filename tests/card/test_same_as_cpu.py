"""On the simulated card, the guards and the rescue checkpoints give the results that they give on a CPU."""

import pickle

import numpy as np
import pytest

from paddle_memsafe.sizes import GIB, MIB
from tests.support import det_project, ocr_project
from tests.support.process import CLI, ROOT, python

pytestmark = [pytest.mark.card, pytest.mark.slow]


def test_the_guards():
    run = python("-m", "tests.support.card_jobs", cwd=ROOT, card=GIB)
    assert [name for name, (on_cpu, on_card) in run.result.items() if on_cpu != on_card] == []
    assert run.result["bands"] == run.result["whole"]
    assert (run.err.count("ran in bands"), "Unprotected" in run.err) == (2, False)


def arrays_in(folder):
    """Of each rescue file, by name."""
    found = {}
    for path in folder.rglob("memsafe_rescue.pd*"):
        for key, value in pickle.loads(path.read_bytes()).items():
            value = value[1] if isinstance(value, tuple) else value  # with the tensor's name
            found[path.suffix, key] = value.tobytes() if isinstance(value, np.ndarray) else value
    return found


FAILS_AT_THE_THIRD_STEP = """
import det_tool, paddle
from ppdet.modeling import FPN
stock, calls, held = FPN.forward, [], []
def forward(*args):
    calls.append(1)
    while len(calls) == 3:
        held.append(paddle.ones([1 << 24]))
    return stock(*args)
FPN.forward = forward
try:
    det_tool.main()
finally:
    held.clear()
"""


def test_paddledetections_rescue_from_a_full_card(project, tmp_path):
    saved = []
    for name, limit in {"cpu": {"cap": 2 * GIB}, "gpu": {"card": 300 * MIB}}.items():
        folder = det_project.write_config(project, tmp_path / name, use_gpu=name == "gpu", use_ema=True)
        (folder / "s.py").write_text(FAILS_AT_THE_THIRD_STEP)
        run = python(*CLI, "run", "s.py", "train", "-c", "job.yml", cwd=folder, **limit)
        assert (run.status, "the training was saved" in run.err) == (1, True), run.err
        saved.append(arrays_in(folder))
    assert "memory on simcard:0" in run.err
    assert {suffix for suffix, _ in saved[1]} == {".pdparams", ".pdema", ".pdopt"}
    assert saved[0] == saved[1]


def test_paddleocrs_rescue(tmp_path):
    saved = []
    for name, card in {"cpu": 0, "gpu": 300 * MIB}.items():
        folder = ocr_project.write_config(tmp_path / name, Global={"use_gpu": name == "gpu"})
        run = ocr_project.run_tool(folder, "train", "-o", "memsafe.budget=1MiB", card=card)
        assert (run.status, "training was saved" in run.err) == (1, True), run.err
        saved.append(arrays_in(folder))
    assert "on the GPU" in run.err
    assert saved[0] == saved[1] != {}
