"""A saved tensor's trip to the host and back, with the CPU standing for the card. This runs on Paddle 2 as well."""

import weakref
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_memsafe.integrations.frameworks.paddle.offload.links import Link
from paddle_memsafe.integrations.frameworks.paddle.offload.saved import SavedTensor

pytestmark = pytest.mark.trainer


@pytest.fixture
def card():
    known = weakref.WeakValueDictionary()
    offloader = SimpleNamespace(
        known=known,
        find=known.get,
        add=lambda storage: known.setdefault(storage.key, storage),
        need=lambda storage: storage.is_on_card or storage.bring_back(),
        keep=lambda storage: None,
    )
    link = Link(paddle.ones([1]).place)
    link.to_host = lambda tensor: paddle.to_tensor(tensor.numpy())
    return SimpleNamespace(offloader=offloader, link=link)


def test_memory_that_two_operators_save_moves_once(card):
    tensor = paddle.rand([4, 6])
    saved = [SavedTensor(tensor, card), SavedTensor(tensor.reshape([24]), card)]
    (storage,) = card.offloader.known.values()
    storage.move_out()
    assert (tensor._is_initialized(), [each._is_initialized() for each in storage.tensors]) == (True, [False, False])
    for each in saved:
        np.testing.assert_array_equal(each.take(is_last_time=True).numpy().ravel(), tensor.numpy().ravel())


def test_a_change_in_place_after_the_move_is_an_error_as_in_stock(card):
    tensor = paddle.rand([4, 6])
    saved = SavedTensor(tensor, card)
    next(card.offloader.known.values()).move_out()
    assert saved.is_unchanged()
    tensor.scale_(2.0)
    with pytest.raises(RuntimeError, match="inplace operation"):
        saved.take(is_last_time=True)
