"""Building blocks made of operators that the band engine knows, and of some that it does not."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F


class Lambda(nn.Layer):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.parts = function, nn.LayerList(layers)

    def forward(self, x):
        return self.function(x, *self.parts)


def conv_bn(inputs, outputs, kernel=3, **options):
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, kernel, padding=kernel // 2, **options), nn.BatchNorm2D(outputs), nn.ReLU()
    )


def wide(channels):
    """A local block that takes far more memory inside than its input and output do."""
    return nn.Sequential(nn.Conv2D(channels, 96, 1), nn.ReLU(), nn.Conv2D(96, 2, 1))


def depthwise(channels, kernel, **options):
    return nn.Conv2D(channels, channels, kernel, groups=channels, **options)


def squeeze_excite(channels, bias=0.0):
    gate = nn.Conv2D(channels, channels, 1, bias_attr=nn.initializer.Constant(bias))
    return Lambda(lambda x, gate: x * F.hardsigmoid(gate(x.mean([2, 3], keepdim=True))), gate)


def with_row_numbers(x):
    return x + paddle.arange(x.shape[2], dtype="float32").reshape([1, 1, -1, 1]) / 100


def down_and_up(x, down, up):
    """A U-Net's step, which pads the enlarged map to an odd size."""
    enlarged = up(down(x))
    return x + F.pad(enlarged, [0, x.shape[3] - enlarged.shape[3], 0, x.shape[2] - enlarged.shape[2]])


def even(x):
    return F.pad(x, [0, x.shape[3] % 2, 0, x.shape[2] % 2])


def joined(x, wide_branch, narrow):
    return narrow(paddle.concat([x, wide_branch(x)], axis=1))


def linear_gate(x, linear):
    return x * F.sigmoid(linear(x.mean([2, 3]))).unsqueeze([2, 3])


def with_a_patch_set(x):
    """The doubled map is still to be computed when its input changes."""
    x = x + 1
    doubled = x * 2
    x[:, :, :9] = 0
    return x + doubled


class Block(NamedTuple):
    build: Callable
    """Takes the number of channels, which the block keeps."""
    is_known: bool = True
    """Whether the table knows all of its operators, so that its input need not exist whole."""


BLOCKS = {
    "residual": Block(
        lambda c: Lambda(lambda x, a, b: x + b(F.relu(a(x))), depthwise(c, 3, padding=1), depthwise(c, 5, padding=2))
    ),
    "stride 2": Block(lambda c: depthwise(c, 3, stride=2, padding=1)),
    "stride 3": Block(lambda c: depthwise(c, 5, stride=3, padding=2)),
    "same padding": Block(lambda c: depthwise(c, 4, stride=2, padding="SAME")),
    "no padding": Block(lambda c: depthwise(c, 7)),
    "reflected padding": Block(lambda c: depthwise(c, 5, padding=2, padding_mode="reflect")),
    "dilation": Block(lambda c: depthwise(c, 3, dilation=6, padding=6)),
    "transposed": Block(lambda c: nn.Conv2DTranspose(c, c, 3, stride=2, padding=1, groups=c)),
    "max pooling": Block(lambda c: nn.MaxPool2D(9, 1, 4)),
    "average pooling": Block(lambda c: nn.AvgPool2D(2, 2, ceil_mode=True)),
    "hidden stride": Block(lambda c: Lambda(lambda x: F.interpolate(F.max_pool2d(x, 4), scale_factor=4))),
    "bilinear": Block(lambda c: nn.Upsample(scale_factor=2, mode="bilinear")),
    "down and up": Block(lambda c: Lambda(down_and_up, nn.MaxPool2D(2), nn.Upsample(scale_factor=2))),
    "softmax over channels": Block(lambda c: nn.Softmax(axis=1)),
    "wide transposed": Block(lambda c: nn.Conv2DTranspose(c, c, 4, stride=3, padding=2, output_padding=1, dilation=2)),
    "uneven kernel": Block(lambda c: nn.Conv2D(c, c, (5, 1), stride=(1, 2), padding=[1, 3, 0, 1])),
    "strided point": Block(lambda c: nn.Conv2D(c, c, 1, stride=2)),
    "overhanging pooling": Block(lambda c: nn.AvgPool2D(3, 2, 1, ceil_mode=True, exclusive=False)),
    "strided max pooling": Block(lambda c: nn.MaxPool2D(3, 2, 1)),
    "repeated edges": Block(lambda c: nn.Pad2D([1, 2, 4, 3], "replicate")),
    "three times the size": Block(lambda c: Lambda(lambda x: F.interpolate(x, [3 * n for n in x.shape[2:]]))),
    "bicubic": Block(lambda c: nn.Upsample(scale_factor=2, mode="bicubic")),
    "halved": Block(lambda c: Lambda(lambda x: F.interpolate(even(x), scale_factor=0.5, mode="bilinear"))),
    "activations": Block(lambda c: nn.Sequential(nn.PReLU(c), nn.Hardswish(), nn.GELU(), nn.Silu(), nn.Dropout())),
    "old batch norm": Block(lambda c: nn.BatchNorm(c, act="relu")),
    "joined branches": Block(lambda c: Lambda(joined, depthwise(c, 5, padding=2), nn.Conv2D(2 * c, c, 1))),
    "in place": Block(lambda c: Lambda(lambda x: F.relu_((x * 2).add_(x)) + x)),
    "spatial attention": Block(lambda c: Lambda(lambda x: x * F.sigmoid(x.max(1, keepdim=True)))),
    "a linear gate": Block(lambda c: Lambda(linear_gate, nn.Linear(c, c))),
    "the greatest value": Block(lambda c: Lambda(lambda x: x / (1 + x.abs().max()))),
    "global pooling": Block(lambda c: Lambda(lambda x, pool: x * pool(x), nn.AdaptiveAvgPool2D(1))),
    "squeeze and excite": Block(squeeze_excite),
    "a gate that is saturated on small values": Block(lambda c: squeeze_excite(c, bias=50)),
    "a faint mean": Block(lambda c: Lambda(lambda x: x + 0.01 * x.mean())),
    "group norm": Block(lambda c: nn.GroupNorm(2, c), is_known=False),
    "row numbers": Block(lambda c: Lambda(with_row_numbers)),
    "aligned corners": Block(
        lambda c: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), is_known=False
    ),
    "a patch that is set": Block(lambda c: Lambda(with_a_patch_set), is_known=False),
    "swapped halves": Block(lambda c: Lambda(lambda x: paddle.concat(x.split(2, 1)[::-1], 1)), is_known=False),
    "wrapping around": Block(lambda c: Lambda(lambda x: paddle.roll(x, 2, axis=2)), is_known=False),
    "a running sum": Block(lambda c: Lambda(lambda x: x.cumsum(axis=2) / 100), is_known=False),
}


class Neck(nn.Layer):
    """Three maps of 4 channels in, two out, and wide ones in between."""

    def __init__(self):
        super().__init__()
        self.lateral = nn.LayerList(nn.Conv2D(4, 128, 1) for _ in range(3))
        self.smooth = nn.LayerList(nn.Sequential(depthwise(128, 3, padding=1), nn.Conv2D(128, 1, 1)) for _ in range(2))

    def forward(self, maps):
        fine, middle, coarse = (lateral(x) for lateral, x in zip(self.lateral, maps))
        fine = fine + F.interpolate(middle + F.interpolate(coarse, scale_factor=2), scale_factor=2)
        return {"fine": self.smooth[0](fine), "coarse": [self.smooth[1](coarse)]}


def calibrated(network, size=(128, 128)):
    """Give an untrained network's batch norms the statistics of a random input, so that its output is not saturated."""
    norms = [layer for layer in network.sublayers() if hasattr(layer, "_variance")]
    for norm in norms:
        norm._momentum = 0.0
    network.train()
    with paddle.no_grad():
        network(paddle.to_tensor(np.random.default_rng(0).normal(size=(2, 3, *size)).astype("float32")))
    network.eval()
    return network
