"""The parts of Paddle that move between releases: its counters, its loader and its static conversion.

`.ci/run` also runs this file on Paddle 2.5.
"""

import paddle
import pytest
from ppdet.modeling import post_process

import paddle_memsafe
from paddle_memsafe.runtime.rewiring import with_globals
from paddle_memsafe.sizes import GIB
from tests.support import det_project, ocr_project
from tests.support.reports import lines
from tests.support.shapes import write_shapes

pytestmark = pytest.mark.trainer
WHOLE_GRAPH = {} if paddle.__version__.startswith("2.5") else {"full_graph": True}


def warnings(run):
    return [line for line in run.said if "warning" in line]


def test_text_detection_is_tiled_or_banded_and_can_be_switched_off(tmp_path):
    ocr_project.write_config(tmp_path, [(800, 1120)], workers=1)
    switched_off = ocr_project.run_tool(tmp_path, "eval", settings=["enable=false"])
    tiled = ocr_project.run_tool(tmp_path, "eval", settings=["budget=100MiB", "oversize=tile"])
    assert switched_off.result["hmean"] == 1
    assert tiled.result["digest"] == switched_off.result["digest"]
    assert ("1 tiled" in tiled.out, " tiled" in switched_off.out) == (True, False)
    banded = ocr_project.run_tool(tmp_path, "eval", settings=["budget=100MiB"])
    assert (banded.result["digest"], "1 in bands" in banded.out) == (tiled.result["digest"], True)
    assert warnings(tiled) == warnings(switched_off) == []
    assert [step["samples"] for step in lines(tmp_path / "out/memsafe", "step")] == [[str(tmp_path / "val/0.png")]] * 2


def test_mask_evaluation_is_bounded_and_its_allocator_recorded(tmp_path):
    """The model is untrained, because training it takes a minute."""
    photos = write_shapes(tmp_path / "val", [det_project.PHOTO])
    (tmp_path / "model.yml").write_text((det_project.SUPPORT / "tiny_mask_rcnn.yml").read_text())
    det_project.write_config(tmp_path, tmp_path, photos, weights="", **det_project.HUNDRED_DETECTIONS)
    assert "MemoryError" in det_project.run_tool(tmp_path, "eval", protected=False, cap=3 * GIB).err
    run = det_project.run_tool(tmp_path, "eval", cap=3 * GIB)
    assert (run.status, warnings(run)) == (0, []), run.err
    assert (tmp_path / "out/mask.json").read_text().count("[2848, 4288]") > 50
    (step,) = lines(tmp_path / "out/memsafe", "step")
    assert step["samples"] == [str(photos / "img/0.jpg")]
    assert step["cpu_peak"] > 0


class Paste(paddle.nn.Layer):
    def forward(self, masks, boxes):
        return post_process.paste_mask(masks, boxes, paddle.full([1], 60.0), paddle.full([1], 80.0))


def test_static_conversion_sees_stock_code(capsys):
    def operators():
        specs = [paddle.static.InputSpec([5, 1, 28, 28]), paddle.static.InputSpec([5, 4])]
        static = paddle.jit.to_static(Paste(), specs, **WHOLE_GRAPH)
        return [op.name() if hasattr(op, "name") else op.type for op in static.forward.main_program.global_block().ops]

    stock = operators()
    paddle_memsafe.enable()
    patched = post_process.MaskPostProcess.__call__
    assert operators() == stock
    assert post_process.MaskPostProcess.__call__ is patched
    assert any("grid_sample" in name for name in stock)
    assert "[memsafe]" not in capsys.readouterr().err


def test_with_globals_keeps_paddles_no_grad():
    @paddle.no_grad()
    def gradients_are_on():
        return paddle.is_grad_enabled(), abs

    assert with_globals(gradients_are_on, abs=10)() == (False, 10)
