"""The recipe in docs/contributing.md is true: its one file guards a new mask head."""

import importlib
import re
import sys

import numpy as np
import paddle
import pytest

import paddle_memsafe
from paddle_memsafe.integrations.ppdet import heads
from tests.support.process import ROOT

pytestmark = pytest.mark.trainer
TOY_HEAD = """
import paddle
from ppdet.modeling.post_process import paste_mask

class ToyHead:
    threshold = 0.5

    def get_masks(self, masks, boxes, scores, height, width):
        keep = paddle.nonzero(scores > 0.3).flatten()
        masks, boxes = paddle.gather(masks, keep), paddle.gather(boxes, keep)
        return boxes, paste_mask(masks, boxes, height, width) >= self.threshold
"""


@pytest.fixture
def toy_head(tmp_path, monkeypatch):
    """The stock head, with the recipe's file added to the folder of heads."""
    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/contributing.md").read_text(encoding="utf-8"), re.S)
    (tmp_path / "heads").mkdir()
    (tmp_path / "heads/toy.py").write_text(recipe)
    (tmp_path / "toy_head.py").write_text(TOY_HEAD)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(heads, "__path__", [*heads.__path__, str(tmp_path / "heads")])
    yield importlib.import_module("toy_head").ToyHead()
    for name in ("toy_head", f"{heads.__name__}.toy"):
        sys.modules.pop(name, None)


def test_the_same_masks_and_a_photo_fits(toy_head):
    masks = paddle.to_tensor(np.random.default_rng(0).random((100, 1, 4, 4), np.float32))
    boxes, scores = paddle.to_tensor([[3.2, 4.1, 40.3, 30.7]] * 100), paddle.linspace(0, 1, 100)
    stock_boxes, stock_masks = toy_head.get_masks(masks, boxes, scores, 48, 64)
    with pytest.raises(MemoryError):
        toy_head.get_masks(masks, boxes, scores, 2848, 4288)

    paddle_memsafe.enable()
    our_boxes, our_masks = toy_head.get_masks(masks, boxes, scores, 48, 64)
    assert isinstance(our_masks, paddle_memsafe.RleMasks)
    np.testing.assert_array_equal(our_boxes, stock_boxes)
    np.testing.assert_array_equal(np.asarray(our_masks), stock_masks)
    assert tuple(toy_head.get_masks(masks, boxes, scores, 2848, 4288)[1].shape) == (70, 2848, 4288)
