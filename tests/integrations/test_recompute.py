"""`recompute` gives the weights, statistics and random streams of stock, in less memory."""

import hashlib
import random

import numpy as np
import pytest

import paddle_memsafe
from paddle_memsafe.errors import MemSafeError
from paddle_memsafe.integrations.frameworks.paddle.recompute import recompute_in
from paddle_memsafe.probes.allocator import Allocator
from paddle_memsafe.sizes import GIB
from tests.support import assigners, det_project, ocr_project
from tests.support.assigners import paddle, tensor
from tests.support.detectors import ppyoloe
from tests.support.networks import Lambda, conv_bn
from tests.support.process import CLI, python
from tests.support.reports import as_json

nn = paddle.nn


class Recogniser(nn.Layer):
    """Convolutions, then attention with dropout, as in PP-OCR's. The first stage is frozen."""

    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(conv_bn(3, 8), conv_bn(8, 8, stride=2), nn.Dropout(0.2), conv_bn(8, 16, stride=2))
        self.stages[0][0].weight.stop_gradient = True
        self.attention = nn.LayerList(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3) for _ in range(2))

    def forward(self, batch):
        columns = self.stages(batch["image"]).mean(axis=2).transpose([0, 2, 1])
        for layer in self.attention:
            columns = layer(columns)
        return {"loss": (columns[..., 0] - 1).square().mean()}


def batch_of(rng, side):
    truth = assigners.padded_truth(rng, side, [3, 1], 3, 1)
    batch = {"image": tensor(rng.normal(size=(2, 3, side, side))), "epoch_id": 100, "gt_class": truth["gt_labels"]}
    return {**batch, "gt_bbox": truth["gt_bboxes"], "pad_gt_mask": truth["pad_gt_mask"]}


def train(build, recompute, steps=20, side=64):
    """A digest of the weights and statistics, the next random number, and the most held after a forward pass."""
    paddle.seed(0)
    rng, model, allocator, held = np.random.default_rng(0), build(), Allocator(paddle), 0
    optimizer = paddle.optimizer.Momentum(0.001, parameters=model.parameters())
    paddle_memsafe.enable(recompute=recompute)
    recompute_in(model)
    for _ in range(steps):
        batch, before = batch_of(rng, side), allocator.sizes()["cpu"]
        loss = model(batch)["loss"]
        held = max(held, allocator.sizes()["cpu"] - before)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        del loss
    weights = np.concatenate([value.numpy().ravel() for value in model.state_dict().values()])
    assert np.isfinite(weights).all()
    return hashlib.sha256(weights).hexdigest(), float(paddle.rand([1])), held


@pytest.mark.parametrize("build", [Recogniser, lambda: ppyoloe(width=0.125, classes=3)], ids=["dropout", "ppyoloe"])
def test_the_weights_are_the_same_in_less_memory(build):
    *stock, stock_held = train(build, recompute=False)
    *ours, held = train(build, recompute=True)
    assert ours == stock
    assert held < stock_held / 2


class Counting(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = conv_bn(3, 3)
        self.register_buffer("calls", paddle.zeros([1]))

    def forward(self, x):
        self.calls[0] = self.calls[0] + 1
        return self.conv(x) * self.calls.clone()


class DrawingInPython(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.source = conv_bn(3, 3), random.Random(0)

    def forward(self, x):
        return self.conv(x * self.source.random())


def overwriting_its_input(x, conv):
    x[:, 0] = x[:, 0] * 2
    return conv(x)


def around(block):
    def loss(batch, block):
        return {"loss": block(batch["image"] + 1).square().mean()}

    return lambda: Lambda(loss, block())


@pytest.mark.parametrize(
    "block",
    [
        Counting,
        DrawingInPython,
        lambda: Lambda(overwriting_its_input, conv_bn(3, 3)),
        lambda: Lambda(lambda x, conv: conv(x.transpose([0, 1, 3, 2]))[:, :, ::2] * x[:, :, 1::2], conv_bn(3, 3)),
        lambda: Lambda(lambda x, conv: conv(conv(x)), conv_bn(3, 3)),
    ],
    ids=["a buffer that changes", "Python's random numbers", "an input that changes", "views", "a shared layer"],
)
def test_awkward_blocks_train_as_stock(block):
    assert train(around(block), True, steps=3, side=8)[:2] == train(around(block), False, steps=3, side=8)[:2]


def test_an_input_that_is_changed_later_is_refused():
    model, x = nn.Sequential(conv_bn(3, 3)), paddle.ones([1, 3, 8, 8])
    paddle_memsafe.enable(recompute=True)
    recompute_in(model)
    loss = model(x).mean()
    x.scale_(2)
    refusal = pytest.raises((MemSafeError, OSError), match="Sequential cannot be recomputed")
    with paddle.no_grad(), refusal:  # Paddle leaves gradients off after a failed backward pass, and this restores them
        loss.backward()


def test_the_second_run_has_the_amp_mode_of_the_first(capsys):
    """Paddle's `auto_cast` does nothing on a CPU, so this sets what it sets on a GPU."""
    tracer, levels = paddle.framework._dygraph_tracer(), paddle.framework.core.AmpLevel

    def note(x, conv):
        print(tracer._amp_level, tracer._amp_dtype, tracer._get_amp_op_list())
        return conv(x + 1)

    model, before = nn.Sequential(Lambda(note, nn.Conv2D(3, 3, 1))), (tracer._amp_dtype, tracer._get_amp_op_list())
    paddle_memsafe.enable(recompute=True)
    recompute_in(model)
    tracer._amp_level, tracer._amp_dtype = levels.O1, "bfloat16"
    tracer._set_amp_op_list({"matmul_v2"}, {"conv2d"})
    try:
        loss = model(paddle.ones([1, 3, 8, 8])).mean()
    finally:
        tracer._amp_level, tracer._amp_dtype = levels.O0, before[0]
        tracer._set_amp_op_list(*before[1])
    loss.backward()
    first, rehearsal, second = capsys.readouterr().out.splitlines()
    assert (rehearsal, second, tracer._amp_level) == (first, first, levels.O0)
    assert "bfloat16" in first


def test_a_static_graph_sees_nothing_of_it():
    model = nn.Sequential(conv_bn(3, 3))

    def operators():
        static = paddle.jit.to_static(model.forward, [paddle.static.InputSpec([1, 3, 8, 8])], full_graph=True)
        block = static.concrete_program.main_program.global_block()
        return [op.name() if hasattr(op, "name") else op.type for op in block.ops]

    stock = operators()
    paddle_memsafe.enable(recompute=True)
    recompute_in(model)
    assert operators() == stock


@pytest.mark.trainer
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_mask_rcnn_with_ema_and_a_frozen_stage(project, tmp_path, ranks):
    backbone = {"depth": 50, "freeze_at": 0}  # deep enough for its activations to make the peak
    options = {"TrainDataset": {"sample_num": 40 * ranks}, "TrainReader": {"batch_size": 2}, "ResNet": backbone}
    det_project.write_config(project, tmp_path, epoch=1, use_ema=True, **options)
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"] * (ranks - 1)
    env, results = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}, []
    for recompute in ("false", "true"):
        words = [*launch, det_project.TOOL, "train", "-c", "job.yml", "-o", f"memsafe.recompute={recompute}"]
        run = python(*CLI, "run", *words, f"save_dir=out-{recompute}", cwd=tmp_path, env=env, cap=4 * GIB)
        assert run.status == 0, run.out + run.err
        results.append(saved_weights(tmp_path / f"out-{recompute}"))
    assert results[0][0] == results[1][0]
    assert results[1][1] < results[0][1]


def saved_weights(folder):
    """The weights and their averages, and the allocator's peak."""
    files = [path for suffix in ("pdparams", "pdema") for path in folder.rglob(f"*.{suffix}")]
    weights = [value.numpy().tobytes() for path in sorted(files) for value in paddle.load(str(path)).values()]
    assert weights
    report = as_json("report", folder)
    return weights, report["ranks"][0]["peaks"]["cpu"]


@pytest.mark.slow
def test_a_text_detector(tmp_path):
    net, settings = {"name": "V5", "size": "mobile"}, {"epoch_num": 1, "eval_batch_step": [100, 100], "seed": 1}
    ocr_project.write_config(tmp_path, train=[(64, 160)] * 20, net=net, Global=settings)
    results = []
    for recompute in ("false", "true"):
        words = ["-o", f"Global.save_model_dir=out-{recompute}", "Train.loader.batch_size_per_card=1"]
        run = ocr_project.run_tool(tmp_path, "train", *words, settings=[f"recompute={recompute}"], cap=4 * GIB)
        assert run.status == 0, run.out + run.err
        results.append(saved_weights(tmp_path / f"out-{recompute}"))
    assert results[0][0] == results[1][0]
    assert results[1][1] < results[0][1]
