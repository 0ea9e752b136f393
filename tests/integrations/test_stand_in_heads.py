"""The DETR and PP-YOLOE wrappers, on stand-ins for the classes that PaddleDetection's wheel lacks."""

import os

import numpy as np
import paddle
import pytest

import paddle_memsafe
from paddle_memsafe import RleMasks
from paddle_memsafe.sizes import GIB
from tests.support.det_stand_ins import CASES, INSTANCES, LOSES_A_ROW, assert_same_output
from tests.support.process import ROOT, python

pytestmark = pytest.mark.trainer
CHECKOUT = os.environ.get("PADDLEDETECTION", "")


@pytest.mark.parametrize(("paste", "kind"), [("rle", RleMasks), ("chunk", paddle.Tensor)])
@pytest.mark.parametrize("name", CASES)
def test_the_output_is_stocks(monkeypatch, capsys, name, paste, kind):
    case = CASES[name]
    case.install(monkeypatch)
    stock = case.run()
    paddle_memsafe.enable(paste=paste)
    protected = case.run()
    assert isinstance(protected[2], kind)
    assert_same_output(protected, stock)
    assert "[memsafe]" not in capsys.readouterr().err
    coverage = stock[2].numpy().mean(axis=(1, 2))
    assert name.endswith("empty") or np.count_nonzero((coverage > 0) & (coverage < 1)) > INSTANCES / 2


def test_the_cases_cover_both_ways_of_rounding():
    heights = [CASES[f"ppyoloe-develop-{name}"].run()[2].shape[1] for name in ("truncated", "npu")]
    assert heights == [LOSES_A_ROW[0] - 1, LOSES_A_ROW[0]]


ON_A_LARGE_PHOTO = """
from tests.support.det_stand_ins import CASES
import json, pytest, paddle_memsafe
shapes = []
for name in ("detr-2.7-plain", "detr-develop-plain", "ppyoloe-develop", "ppyoloe-develop-exported"):
    CASES[name].install(pytest.MonkeyPatch())
    with pytest.raises(MemoryError):
        CASES[name].run(size=(7680, 11520))
    paddle_memsafe.enable()
    shapes.append(CASES[name].run(size=(7680, 11520))[2].shape)
    paddle_memsafe.disable()
print("RESULT", json.dumps(shapes))
"""


def test_a_photo_under_a_cap_that_kills_stock():
    assert python("-c", ON_A_LARGE_PHOTO, cap=2 * GIB).result == [[INSTANCES, 7680, 11520]] * 4


@pytest.mark.skipif(not CHECKOUT, reason="needs PADDLEDETECTION set to a checkout")
def test_the_stand_ins_equal_the_real_classes():
    run = python("-m", "tests.support.det_stand_ins", env={"PYTHONPATH": os.pathsep.join([CHECKOUT, str(ROOT)])})
    assert len(run.result) >= 4
    assert run.said == []
