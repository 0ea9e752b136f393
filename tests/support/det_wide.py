"""`det_tool` with one more architecture, whose training takes much memory and little time."""

import det_tool
import paddle
from paddle import nn
from ppdet.core.workspace import register


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2D(48, 48, 1, bias_attr=False)

    def forward(self, x):
        x = self.mix(x)
        for _ in range(3):
            x = nn.functional.relu(x)
        return x


@register
class Wide(nn.Layer):
    """For a 256x256 image each map takes 12 MiB, and a training step keeps 30 of them."""

    __category__ = "architecture"

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(10)))

    def load_meanstd(self, transforms):
        """The trainer calls this."""

    def forward(self, inputs):
        return {"loss": self.blocks(paddle.tile(inputs["image"], [1, 16, 1, 1])).mean()}


main = det_tool.main
