"""Runs each guard on the CPU and on the simulated card, and prints a digest of each result."""

import hashlib
import json

import numpy as np

import paddle_memsafe
from paddle_memsafe.guards import chunks
from paddle_memsafe.integrations.frameworks.paddle.recompute import recompute_in
from paddle_memsafe.masks.stack import decode_rle
from paddle_memsafe.sizes import MIB
from tests.support import assigners
from tests.support.assigners import paddle, tensor
from tests.support.blobs import blob_masks, log_uniform_boxes
from tests.support.detectors import ppyoloe
from tests.support.networks import Lambda, conv_bn

nn = paddle.nn


def paste(mode):
    from ppdet.modeling.post_process import MaskPostProcess

    rng, size = np.random.default_rng(0), (120, 160)
    boxes = np.c_[np.zeros((6, 2)), log_uniform_boxes(rng, 6, size)]
    paddle_memsafe.enable(paste=mode, budget="200KiB")
    masks = MaskPostProcess()(tensor(blob_masks(rng, 6)), tensor(boxes), tensor([6], "int32"), tensor([size], "int32"))
    if mode == "rle":
        return [decode_rle(rle) for rle in masks.rles]
    assert masks.place == paddle.ones([1]).place
    return [masks]


def assign(name):
    chunks._CHUNK_BYTES.update(cpu=0, gpu=0)
    call = getattr(assigners, name)(np.random.default_rng(0), [70, 90], grid=8)
    paddle_memsafe.enable()
    return call()


def recompute():
    rng, model = np.random.default_rng(0), ppyoloe(width=0.125, classes=3)
    optimizer = paddle.optimizer.Momentum(0.001, parameters=model.parameters())
    paddle_memsafe.enable(recompute=True)
    recompute_in(model)
    for _ in range(3):
        truth = assigners.padded_truth(rng, 64, [3, 1], 3, 1)
        batch = {"image": tensor(rng.normal(size=(2, 3, 64, 64))), "epoch_id": 100, "gt_class": truth["gt_labels"]}
        model({**batch, "gt_bbox": truth["gt_bboxes"], "pad_gt_mask": truth["pad_gt_mask"]})["loss"].backward()
        optimizer.step()
        optimizer.clear_grad()
    return model.state_dict().values()


def bands(budget):
    """A flat page shows how the global pool rounds. The last value shows whether the random stream has moved."""

    def forward(x, body, head):
        paddle.rand([1])
        y = body(x)
        return head(y * nn.functional.adaptive_avg_pool2d(y, 1))

    model = Lambda(forward, conv_bn(3, 32), nn.Conv2D(32, 1, 1))
    model.eval()
    with paddle.no_grad():
        model = paddle_memsafe.protect(model, budget=budget) if budget else model
        return [model(paddle.full([1, 3, 700, 500], 0.7)), paddle.rand([1])]


JOBS = {
    "paste=rle": lambda: paste("rle"),
    "paste=chunk": lambda: paste("chunk"),
    **{name: lambda name=name: assign(name) for name in ("task_aligned", "atss", "label_box", "hungarian")},
    "recompute": recompute,
    "bands": lambda: bands(20 * MIB),
    "whole": lambda: bands(None),
}


def digest(job, device):
    paddle_memsafe.disable()
    paddle.set_device(device)
    paddle.seed(0)
    return hashlib.sha256(b"".join(np.array(value).tobytes() for value in job())).hexdigest()


if __name__ == "__main__":
    print("RESULT", json.dumps({name: [digest(job, "cpu"), digest(job, "gpu")] for name, job in JOBS.items()}))
