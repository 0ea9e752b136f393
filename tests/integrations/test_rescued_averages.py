"""A rescue with PaddleOCR 3's EMA. No wheel has that trainer, so this loop imitates how it swaps the weights."""

import types

import pytest

from paddle_memsafe.integrations.ppocr.rescue import OcrRescue
from paddle_memsafe.runtime.loop import Loop

pytestmark = pytest.mark.trainer


def save_model(model, optimizer, folder, logger, config, prefix, ema, train_state, **progress):
    import paddle

    paddle.save(model.state_dict(), f"{folder}/{prefix}.pdparams")
    if train_state is not None:
        paddle.save(train_state, f"{folder}/{prefix}.pdema")


def train(model, ema, place):
    def reach(here):
        if (global_step, here) == (2, place):
            raise MemoryError

    for global_step in (1, 2):
        model.set_state_dict({"weight": model.weight * 0 + global_step})
        reach("step")
        _ema_train_state = {"weight": model.weight.clone()}
        model.set_state_dict(ema.apply())
        reach("best")
        model.set_state_dict({"weight": _ema_train_state["weight"] + 10})
        _ema_train_state_latest = {"weight": model.weight.clone()}
        model.set_state_dict(ema.apply())
        reach("latest")
        model.set_state_dict(_ema_train_state_latest)


@pytest.mark.parametrize(("place", "trained"), [("step", 2), ("best", 2), ("latest", 12)])
def test_the_weights_and_their_averages_are_both_saved(tmp_path, place, trained):
    import paddle

    model = paddle.nn.Linear(1, 1, bias_attr=False)
    ema = types.SimpleNamespace(apply=lambda: {"weight": paddle.full([1, 1], -1.0)})
    config = {"Global": {"save_model_dir": tmp_path}}
    arguments = {"config": config, "model": model, "optimizer": None, "ema": ema, "pre_best_model_dict": {}}
    with pytest.raises(MemoryError), OcrRescue(train, arguments, Loop("PaddleOCR")).guarding():
        train(model, ema, place)
    saved = [paddle.load(str(tmp_path / f"memsafe_rescue.{kind}"))["weight"].item() for kind in ("pdema", "pdparams")]
    assert saved == [trained, -1]
