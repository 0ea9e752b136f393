"""One training step with `recompute` on and off: the peak of its activations, and its time. Then, at a small size,
whether the weights are the same after 20 steps.

PADDLEOCR must be a checkout of 3.x, for the text detector and the recogniser. Give a word of a model's name to run
only that one.
"""

import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import yaml

import paddle_memsafe
from benchmarks.assigners import peak_of
from benchmarks.common import finish, time_ratio
from paddle_memsafe.integrations.frameworks.paddle.recompute import recompute_in
from paddle_memsafe.sizes import format_bytes
from tests.support import assigners
from tests.support.assigners import paddle, tensor
from tests.support.detectors import ppyoloe

SIDE = 480


def ocr_model(name, edit=lambda config: None):
    checkout = Path(os.environ["PADDLEOCR"])
    sys.path.insert(0, str(checkout))
    from ppocr.losses import build_loss
    from ppocr.modeling.architectures import build_model

    config = yaml.safe_load((checkout / f"configs/{name}.yml").read_text())
    edit(config)
    return build_model(config["Architecture"]), build_loss(config["Loss"])


def text_detector(side, rng):
    model, loss = ocr_model("det/PP-OCRv5/PP-OCRv5_mobile_det")
    batch = [
        tensor(rng.normal(size=(2, 3, side, side))),
        *(tensor(rng.random((2, side, side)) < 0.5) for _ in range(4)),
    ]
    return model, lambda: loss(model(batch[0]), batch)["loss"]


def recogniser(side, rng):
    def with_classes(config):
        config["Architecture"]["Head"]["out_channels_list"] = {"CTCLabelDecode": 40, "NRTRLabelDecode": 43}

    model, loss = ocr_model("rec/PP-OCRv5/PP-OCRv5_mobile_rec", with_classes)
    lines = max(1, side // 120)
    labels = [tensor(rng.integers(4, 39, (lines, 25)), "int64") for _ in range(2)]
    batch = [tensor(rng.normal(size=(lines, 3, 48, 320))), *labels, tensor([9] * lines, "int64"), tensor([1] * lines)]
    return model, lambda: loss(model(batch[0], data=batch[1:]), batch)["loss"]


def object_detector(side, rng):
    model, truth = ppyoloe(width=0.5, classes=80), assigners.padded_truth(rng, side, [10, 10], 80, 1)
    batch = {"image": tensor(rng.normal(size=(2, 3, side, side))), "epoch_id": 100, "gt_class": truth["gt_labels"]}
    batch.update(gt_bbox=truth["gt_bboxes"], pad_gt_mask=truth["pad_gt_mask"])
    return model, lambda: model(batch)["loss"]


def trained_weights(build, recompute):
    paddle.seed(0)
    np.random.seed(0)  # the recogniser draws some of its first weights from NumPy
    model, loss = build(64, np.random.default_rng(0))
    paddle_memsafe.enable(recompute=recompute)
    recompute_in(model)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    for _ in range(20):
        loss().backward()
        optimizer.step()
        optimizer.clear_grad()
    weights = np.concatenate([value.numpy().ravel() for value in model.state_dict().values()])
    assert np.isfinite(weights).all()
    return hashlib.sha256(weights).digest()


def compare(build):
    paddle.seed(0)
    model, loss = build(SIDE, np.random.default_rng(0))
    recompute_in(model)

    def step(recompute):
        paddle_memsafe.enable(recompute=recompute)
        loss().backward()

    step(False)  # makes the gradients, which are no activations
    stock, ours = peak_of(lambda: step(False)), peak_of(lambda: step(True))
    return stock, ours, time_ratio(lambda: step(True), lambda: step(False), rounds=7)


# With how many times less memory each must take. The recogniser has no target.
CASES = {
    "PP-OCRv5 mobile detector": (text_detector, 2.5),
    "PP-YOLOE+ s": (object_detector, 2),
    "PP-OCRv5 mobile recogniser": (recogniser, None),
}


def main():
    rows, met = [], True
    for name, (build, least) in CASES.items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        stock, ours, time = compare(build)
        is_same = trained_weights(build, True) == trained_weights(build, False)
        rows.append([name, format_bytes(stock), format_bytes(ours), f"{stock / ours:.2f}", f"{time:.2f}", is_same])
        met &= is_same and (least is None or (stock / ours >= least and time <= 1.4))
    finish(["Model", "Stock", "Recomputed", "Times less", "Time", "Same weights"], rows, met)


if __name__ == "__main__":
    main()
